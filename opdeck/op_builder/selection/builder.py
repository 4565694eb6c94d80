"""The builder of an op."""

import importlib.util
import re
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from opdeck.op_builder.contract.composite import Composite
from opdeck.op_builder.contract.declaration import DEFINED, Declaration
from opdeck.op_builder.contract.definition import define
from opdeck.op_builder.contract.kernel import Kernel, KernelError, Verdict

from . import choice, dispatch


class Compatibility(int):
    """A truth value with its reason. It is an int so that it compares and stores like a bool."""

    reason: str
    kernel: str | None
    operators: Mapping[str, str]
    verdicts: tuple[Verdict, ...] = ()  # those that are known so far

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

    Defining a subclass defines its `operators` in torch's dispatcher. Its `samples` module and its
    Python kernels are found by name in the package.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declared = vars(cls)  # by this class itself, and not by a base
        if "schemas" in declared:
            raise TypeError(
                f"{cls.__name__} lists `schemas`, which opdeck 0.2 no longer takes. Replace them "
                "with `operators = (Operator(schema, outputs=..., reference=...), ...)`: `outputs` "
                "does the work of fake.py, and `sharding=` that of sharding.py"
            )
        if not (operators := declared.get("operators")):  # a base class, or a variant of an op
            return
        if not getattr(cls, "NAME", "").isidentifier():
            raise TypeError(f"{cls.__name__} needs a NAME that is a valid identifier")
        module = sys.modules[cls.__module__]
        if not module.__package__ or not module.__file__:
            raise TypeError(f"{cls.__name__} must be defined in a package, beside its kernels")
        cls.qualified_name = f"{cls.namespace}::{cls.NAME}"
        if cls.qualified_name in DEFINED:
            raise TypeError(f"an op named {cls.NAME!r} is already defined in {cls.namespace!r}")
        cls.package, cls.folder = module.__package__, Path(module.__file__).parent
        served = [operator for operator in operators if not isinstance(operator, Composite)]
        cls.kernel_operators = {operator.name: operator for operator in served}
        cls.schemas = tuple(operator.schema for operator in served)
        _require_samples(cls)
        DEFINED[cls.qualified_name] = cls
        for operator in sorted(operators, key=lambda operator: operator.forward is not None):
            if isinstance(operator, Composite):
                define(operator, cls.namespace, operator.run)
            else:
                define(operator, cls.namespace, partial(dispatch.run, cls, operator.name))
                if operator.backward and not cls.is_built_in():
                    operator.check_backward = partial(_check_backward, cls, operator.name)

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
            answer.operators, answer.verdicts = kernel.operators, kernel.verdicts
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
        package = sys.modules[self.package]
        public = {name: getattr(package, name) for name in getattr(package, "__all__", ())}
        return LoadedOp(**{**public, "kernel": kernel})


def _require_samples(op: type[Declaration]) -> None:
    """With no samples, nothing could check the op's kernels or its gradients."""
    operators = op.kernel_operators.values()
    if any(operator.samples for operator in operators):
        return
    if importlib.util.find_spec(f"{op.package}.samples"):
        return
    from .technologies import kernel_modules  # here, to keep `import opdeck` light

    brought = [f"a backward for {operator.name}" for operator in operators if operator.backward]
    brought += ["sources"] if op.sources else []
    for path in kernel_modules(op):  # which may be for another op of the package
        source = path.read_text(encoding="utf-8", errors="replace")
        if op.kernel_operators.keys() & re.findall(r"\w+", source):
            brought.append(path.relative_to(op.folder).as_posix())
    if brought:
        raise TypeError(
            f"{op.__name__} brings {' and '.join(brought)}, but no samples to check that on. Give "
            "each operator `samples=`, or add a samples.py to the package"
        )


def _check_backward(op: type[Declaration], name: str, needs: set[str], like: Tensor) -> bool:
    from .harness import check_before_use  # here, to keep `import opdeck` light

    return check_before_use(op, op.kernel_operators[name], needs, like)


def check_kernel(builder: OpBuilder, kernel: Kernel | None = None, *, quick: bool = False) -> int:
    """Run the op's samples on the builder's device, and return how many ran.

    Raises `AssertionError` at the first wrong result or gradient, or bad argument that is not
    refused as the reference refuses it. `quick` takes only what a kernel passes before first use.
    """
    from .harness import check_samples  # here, to keep `import opdeck` light

    return check_samples(builder, kernel or builder.kernel(), quick)
