"""The builder of an op."""

import sys
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from opdeck._utils.import_hook import when_imported
from opdeck._utils.interrupts import is_interruption

from .contract.declaration import Declaration, SchemaOperator
from .contract.definition import define
from .contract.kernel import Kernel, KernelError
from .selection import choice, dispatch, harness

_defined: set[tuple[str, str]] = set()


class Compatibility(int):
    """A truth value with its reason. It is an int so that it compares and stores like a bool."""

    reason: str
    kernel: str | None
    operators: Mapping[str, str]

    def __new__(cls, ok: bool, reason: str = "", kernel: str | None = None) -> "Compatibility":
        self = super().__new__(cls, ok)
        self.reason, self.kernel, self.operators = reason, kernel, {}
        return self

    def __repr__(self) -> str:
        return f"{bool(self)} ({self.reason})"


class LoadedOp(SimpleNamespace):
    """An op's public functions, with the `kernel` that runs them."""

    kernel: Kernel


class OpBuilder(Declaration):
    """Describes the op in the package where the subclass is defined.

    Defining a subclass defines its `operators` in torch's dispatcher. `samples.py` and each
    `<technology>_kernel.py` are found by name in the package. A subclass may give `schemas`
    instead, and then `reference.py`, `fake.py` and `sharding.py` are found by name too.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "schemas" in vars(cls):
            operators: Any = [SchemaOperator(schema, cls) for schema in cls.schemas]
        elif not (operators := vars(cls).get("operators")):
            return
        if not getattr(cls, "NAME", "").isidentifier():
            raise TypeError(f"{cls.__name__} needs a NAME that is a valid identifier")
        module = sys.modules[cls.__module__]
        if not module.__package__ or not module.__file__:
            raise TypeError(f"{cls.__name__} must be defined in a package, beside its kernels")
        if (cls.namespace, cls.NAME) in _defined:
            raise TypeError(f"an op named {cls.NAME!r} is already defined in {cls.namespace!r}")
        _defined.add((cls.namespace, cls.NAME))
        cls._package, cls._folder = module.__package__, Path(module.__file__).parent
        cls._operators = {operator.name: operator for operator in operators}
        cls.schemas = tuple(operator.schema for operator in operators)
        for operator in sorted(operators, key=lambda operator: operator.forward is not None):
            define(operator, cls.namespace, partial(dispatch.run, cls, operator.name))
        if (cls._folder / "sharding.py").exists():
            when_imported("torch.distributed.tensor", cls._load_sharding_rules)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.NAME!r}>"

    @property
    def name(self) -> str:
        return self.NAME

    def is_compatible(self, verbose: bool = False) -> Compatibility:
        """Whether `load()` can succeed, with the kernel it would take and why. Builds nothing."""
        try:
            kernel = choice.predict(self)
            answer = Compatibility(True, kernel.reason, kernel.name)
            answer.operators = kernel.operators
        except KernelError as error:
            answer = Compatibility(False, str(error))
        if verbose:
            print(f"{self.NAME}: {answer.reason}", file=sys.stderr)
        return answer

    def kernel(self) -> Kernel:
        """Each operator's best kernel for the target, built and checked if it was not yet."""
        return dispatch.activate(self)

    def load(self, verbose: bool = False) -> LoadedOp:
        """The op's public functions, with their kernel ready."""
        kernel = self.kernel()
        if verbose:
            print(f"{self.NAME}: {kernel.name}, {kernel.reason}", file=sys.stderr)
        package = sys.modules[self._package]
        public = {name: getattr(package, name) for name in getattr(package, "__all__", ())}
        return LoadedOp(**{**public, "kernel": kernel})

    @classmethod
    def _load_sharding_rules(cls) -> None:
        try:
            cls._module("sharding")
        except Exception as error:  # it runs inside someone else's import of DTensor
            if is_interruption(error):
                raise
            warnings.warn(f"op {cls.NAME!r} cannot take DTensors: {error!r}", stacklevel=2)


def check_kernel(builder: OpBuilder, kernel: Kernel | None = None, *, quick: bool = False) -> int:
    """Run the op's samples on the builder's device, and return how many ran.

    Raises `AssertionError` at the first wrong result, or bad argument that is not refused as the
    reference refuses it. `quick` takes only the samples that a kernel passes before its first use.
    """
    return harness.check_samples(builder, kernel or builder.kernel(), quick)
