"""A loaded kernel, and a candidate for one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

REFERENCE = "reference"

Functions = Mapping[str, Callable[..., Any]]
# Registers native code under a namespace, and returns the function that undoes it.
Registrar = Callable[[str], Callable[[], None]]


class KernelError(RuntimeError):
    """A kernel cannot be built, loaded or trusted."""


class KernelFallbackWarning(RuntimeWarning):
    """An op runs on a slower kernel than the device's best."""


@dataclass(frozen=True)
class Kernel:
    """One implementation of an op's operators.

    `name` is the technology ("cpp", "triton", "reference") or the backend that brought it, and
    `variant` the instruction set, if any. `set_aside` says why each better kernel was not taken.
    """

    name: str
    functions: Functions
    variant: str = ""
    reason: str = ""
    set_aside: tuple[str, ...] = ()
    _register: Registrar | None = None

    def __str__(self) -> str:
        return _label(self.name, self.variant)


@dataclass(frozen=True)
class Candidate:
    """A kernel that has not been loaded yet. `probe` and `load` raise `KernelError`."""

    name: str
    load: Callable[[], Kernel]
    probe: Callable[[], str]  # says what loading would do, and compiles nothing
    fingerprint: Callable[[], str]  # changes with the code and its compiler
    variant: str = ""

    @property
    def label(self) -> str:
        return _label(self.name, self.variant)


def _label(name: str, variant: str) -> str:
    return f"{name} ({variant})" if variant else name
