"""A loaded kernel, and a candidate for one."""

from collections.abc import Callable, Mapping
from ctypes import CDLL
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

REFERENCE = "reference"
NO_KERNEL = "none"

Functions = Mapping[str, Callable[..., Any]]
# Registers native code under a namespace, and returns the function that undoes it.
Registrar = Callable[[str], Callable[[], None]]
Outcome = Literal["passed", "wrong", "raised", "broken", "unchecked", "unavailable"]


class KernelError(RuntimeError):
    """A kernel cannot be built, loaded or trusted."""


class BrokenKernelError(KernelError):
    """Its toolchain is here, and yet it does not build or load."""


class KernelFallbackWarning(RuntimeWarning):
    """An op runs on a slower kernel than the device's best."""


class Verdict(NamedTuple):
    """What came of trying one kernel for one operator. Only a kernel that has passed is run.

    "wrong" and "raised" come from the samples, and "broken" from building or loading. "unchecked"
    means that the operator has no quick sample, and "unavailable" that the machine lacks something.
    """

    operator: str
    kernel: str
    outcome: Outcome
    reason: str = ""

    @property
    def is_fault(self) -> bool:
        return self.outcome in ("wrong", "raised", "broken")


@dataclass(frozen=True)
class Kernel:
    """One implementation of an op's operators.

    `name` is the technology ("cpp", "triton", "reference") or the backend that brought it, and
    `variant` the instruction set, if any. `set_aside` says why each better kernel was not taken.
    `operators` names the kernel that runs each operator, since this one may lack some, and
    `verdicts` has every kernel that was tried for each, best first. Only a native kernel has a
    `library`, and a way to `register` it with torch's dispatcher.
    """

    name: str
    functions: Functions
    variant: str = ""
    reason: str = ""
    set_aside: tuple[str, ...] = ()
    operators: Mapping[str, str] = field(default_factory=dict)
    register: Registrar | None = field(default=None, repr=False)
    library: CDLL | None = field(default=None, repr=False)
    verdicts: tuple[Verdict, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        others = dict.fromkeys(name for name in self.operators.values() if name != self.name)
        return " + ".join([_label(self.name, self.variant), *others])


@dataclass(frozen=True)
class Candidate:
    """A kernel that has not been loaded yet. `probe` and `load` raise `KernelError`."""

    name: str
    load: Callable[[], Kernel]
    probe: Callable[[], Kernel]  # describes what loading would give, and compiles nothing
    fingerprint: Callable[[], str]  # changes with the code and its compiler
    variant: str = ""

    @property
    def label(self) -> str:
        return _label(self.name, self.variant)


def _label(name: str, variant: str) -> str:
    return f"{name} ({variant})" if variant else name
