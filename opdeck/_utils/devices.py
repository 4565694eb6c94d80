"""What sets a device apart: the traits that its backend declares, and what checking finds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch

from . import torch_internals as internals

HOST_TYPES = ("cpu", "meta")


@dataclass(frozen=True, kw_only=True)
class DeviceTraits:
    """What opdeck cannot find out about a device by trying. The defaults are right for any."""

    eager: bool = False
    """Each operator runs and rounds on its own, and a tensor can be viewed as another dtype."""
    compiles_steps: bool = False
    """It keeps a program for each step's shapes, so `mark_step` serves in place of graphs."""
    packages: tuple[str, ...] = ()
    """The top-level Python packages that drive it. A fast path may leave their code out."""
    packed_int4_dims: Literal[2, 4] | None = 4
    """How many dimensions its `aten::_weight_int4pack_mm` wants its codes in. None: not tried."""
    has_fake_tensors: bool = False
    """torch's fake tensors can stand for its own, so modules are tried on those."""
    known_to_libraries: bool = False
    """transformers takes its device type as it is, and needs no patch."""

    def __post_init__(self) -> None:
        if isinstance(self.packages, str) or not all(map(str.isidentifier, self.packages)):
            raise ValueError(f"packages must be top-level names in a tuple, not {self.packages!r}")
        if self.packed_int4_dims not in (2, 4, None):
            raise ValueError(f"packed_int4_dims is 2, 4 or None, not {self.packed_int4_dims!r}")


UNDECLARED_TRAITS = DeviceTraits()
HOST_TRAITS = DeviceTraits(eager=True, has_fake_tensors=True, known_to_libraries=True)

driver_packages: set[str] = set()  # of every backend that has started
on_new_drivers: list[Callable[[], None]] = []
# The accelerator's layer puts in what gives a device type's traits, and what gives its `Target`.
# The second is here so that `import opdeck` can set it without importing the op builder.
traits_resolvers: list[Callable[[str], DeviceTraits]] = []
target_resolvers: list[Callable[[str | None], object]] = []


def add_drivers(packages: tuple[str, ...]) -> None:
    if not driver_packages.issuperset(packages):
        driver_packages.update(packages)
        for listener in on_new_drivers:
            listener()


@internals.constant_when_compiled
def is_eager(device_type: str) -> bool:
    """For code that torch.compile traces, which could not follow the search for a backend."""
    return traits_of(device_type).eager


def traits_of(device_type: str) -> DeviceTraits:
    """Its backend need not be the chosen one, and is started if it has not been."""
    return HOST_TRAITS if device_type in HOST_TYPES else traits_resolvers[0](device_type)


@cache
def is_functionalized(device: torch.device) -> bool:
    """Whether its views and writes exist only in torch's functionalization, as a lazy device's."""
    return device.type not in HOST_TYPES and internals.makes_functional_tensors(device)


def has_strided_memory(device: torch.device) -> bool:
    """Whether its tensors have an address and strides. Asking for those may otherwise crash."""
    return not (is_functionalized(device) or traits_of(device.type).compiles_steps)
