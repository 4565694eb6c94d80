"""The declarative description of an op."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, ClassVar

from . import _dispatch, _selection
from ._kernel import Kernel, KernelError
from ._target import Target


class Compatibility(int):
    """A truth value with its reason. It is an int so that it compares and stores like a bool."""

    reason: str
    kernel: str | None

    def __new__(cls, ok: bool, reason: str = "", kernel: str | None = None) -> "Compatibility":
        self = super().__new__(cls, ok)
        self.reason = reason
        self.kernel = kernel
        return self

    def __repr__(self) -> str:
        return f"{bool(self)} ({self.reason})"


class LoadedOp(SimpleNamespace):
    """An op's public functions, with the `kernel` that runs them."""

    kernel: Kernel


class OpBuilder:
    """Describes the op in the package where the subclass is defined.

    Defining a subclass defines its `schemas` in torch's dispatcher. The rest is found by name in
    the package: `reference.py`, `samples.py`, and optionally `fake.py`, `sharding.py` and
    `<technology>_kernel.py`.
    """

    NAME: ClassVar[str]
    namespace: ClassVar[str] = "opdeck"
    schemas: ClassVar[tuple[str, ...]] = ()
    sources: ClassVar[tuple[str, ...]] = ()  # relative to the package, as are include_dirs
    include_dirs: ClassVar[tuple[str, ...]] = ()
    cxx_flags: ClassVar[tuple[str, ...]] = ()
    nvcc_flags: ClassVar[tuple[str, ...]] = ()
    link_flags: ClassVar[tuple[str, ...]] = ()

    _package: ClassVar[str]
    _folder: ClassVar[Path]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "schemas" not in vars(cls):
            return
        if not getattr(cls, "NAME", "").isidentifier():
            raise TypeError(f"{cls.__name__} needs a NAME that is a valid identifier")
        module = sys.modules[cls.__module__]
        if not module.__package__ or not module.__file__:
            raise TypeError(f"{cls.__name__} must be defined in a package, beside its reference.py")
        cls._package = module.__package__
        cls._folder = Path(module.__file__).parent
        _dispatch.define(cls)

    def __init__(self, target: Target | None = None) -> None:
        self._target = target

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.NAME!r}>"

    @property
    def name(self) -> str:
        return self.NAME

    @property
    def target(self) -> Target:
        """The device that this builder works for: the current accelerator's, unless given."""
        return self._target or _dispatch.target_for(None)

    def is_compatible(self, verbose: bool = False) -> Compatibility:
        """Whether `load()` can succeed, with the kernel it would take and why. Builds nothing."""
        try:
            kernel, reason = _selection.predict(self)
            answer = Compatibility(True, reason, kernel)
        except KernelError as error:
            answer = Compatibility(False, str(error))
        if verbose:
            print(f"{self.NAME}: {answer.reason}", file=sys.stderr)
        return answer

    def kernel(self) -> Kernel:
        """The best kernel for the target, built, loaded and checked if it was not yet."""
        return _dispatch.activate(self)

    def load(self, verbose: bool = False) -> LoadedOp:
        """The op's public functions, with their kernel ready."""
        kernel = self.kernel()
        if verbose:
            print(f"{self.NAME}: {kernel.name}, {kernel.reason}", file=sys.stderr)
        package = sys.modules[self._package]
        public = {name: getattr(package, name) for name in getattr(package, "__all__", ())}
        return LoadedOp(**{**public, "kernel": kernel})

    @classmethod
    def _operators(cls) -> list[str]:
        return [schema.partition("(")[0].strip() for schema in cls.schemas]

    @classmethod
    def _has_module(cls, name: str) -> bool:
        return importlib.util.find_spec(f"{cls._package}.{name}") is not None

    @classmethod
    def _module(cls, name: str) -> ModuleType:
        return importlib.import_module(f"{cls._package}.{name}")
