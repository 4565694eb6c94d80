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
    """A kernel cannot be built or loaded, or a setting that selects kernels is invalid."""


class BrokenKernelError(KernelError):
    """The kernel's toolchain is installed, but the kernel does not build or load."""


class KernelFallbackWarning(RuntimeWarning):
    """An op falls back to a slower kernel than the device's best. Each cause is reported once."""


class Verdict(NamedTuple):
    """The result of trying one kernel for one operator. Only a kernel that has passed is used.

    Attributes:
        operator: The operator's name.
        kernel: The kernel's name, such as `"cpp"`.
        outcome: `"passed"`; `"wrong"` or `"raised"` on a sample; `"broken"` if it does not build or
            load; `"unchecked"` if the operator has no quick sample; or `"unavailable"` if the
            machine lacks something that it needs.
        reason: Why it did not pass.
    """

    operator: str
    kernel: str
    outcome: Outcome
    reason: str = ""

    @property
    def is_fault(self) -> bool:
        """Whether the kernel itself is at fault: it was wrong, raised or is broken."""
        return self.outcome in ("wrong", "raised", "broken")


@dataclass(frozen=True)
class Kernel:
    """One implementation of an op's operators, as `OpBuilder.kernel` returns it.

    To pass functions of your own to `check_kernel`, give only a name and the functions.

    Attributes:
        name: The technology (`"cpp"`, `"triton"`, `"reference"`), or the backend that supplied it.
        functions: The function for each operator, by the operator's name.
        variant: The instruction set or device that it was built for, if any.
        reason: Why it was chosen.
        set_aside: Why each better kernel was skipped.
        operators: The name of the kernel that runs each operator. An operator that this kernel
            lacks, or for which it failed its check, falls back to another.
        register: For a native kernel, a function that registers it with torch's dispatcher under a
            namespace, and returns the function that unregisters it.
        library: For a native kernel, its shared library.
        verdicts: A `Verdict` for every kernel that was tried for each operator, best first.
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
