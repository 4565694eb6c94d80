"""What sets a device apart, so that the core never has to name one.

What can be checked at run time is checked: a new tensor shows whether a device is functionalized.
The backend declares the rest as `DeviceTraits`. tests/test_device_names.py enforces this.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch

from . import torch_internals as internals

HOST_TYPES = ("cpu", "meta")


@dataclass(frozen=True, kw_only=True)
class DeviceTraits:
    """Facts about a device that opdeck cannot detect. A backend declares them in `traits`.

    The defaults give correct results on any device, and each trait only enables something faster.
    A tensor gets its own device's traits, whichever accelerator is chosen. For a backend whose
    `device_type` is "cpu", only `compiles_steps` and `packages` are read.

    Args:
        eager: Each operator runs and rounds on its own, and a tensor can be viewed as another
            dtype. Otherwise packing goes through the host, and references force their roundings.
        compiles_steps: The device compiles a program for each step's shapes, which `mark_step()`
            launches. `generate` then keeps its shapes fixed, as it does for graphs.
        packages: The top-level Python packages that drive the device. Otherwise their code counts
            as a user's, and fast paths that would skip it are turned off.
        packed_int4_dims: How many dimensions the codes of `aten::_weight_int4pack_mm` have. With 4,
            Apple's order of codes is tried and then NVIDIA's. With None, the operator is not used.
        has_fake_tensors: torch's fake tensors work for the device. Otherwise modules are analysed
            with fake CPU tensors.
        known_to_libraries: transformers accepts the device type. Otherwise one of its methods is
            patched.
    """

    eager: bool = False
    compiles_steps: bool = False
    packages: tuple[str, ...] = ()
    packed_int4_dims: Literal[2, 4] | None = 4
    has_fake_tensors: bool = False
    known_to_libraries: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.packages, str) or not all(map(str.isidentifier, self.packages)):
            raise ValueError(f"packages must be top-level names in a tuple, not {self.packages!r}")
        if self.packed_int4_dims not in (2, 4, None):
            raise ValueError(f"packed_int4_dims is 2, 4 or None, not {self.packed_int4_dims!r}")


UNDECLARED_TRAITS = DeviceTraits()
HOST_TRAITS = DeviceTraits(eager=True, has_fake_tensors=True, known_to_libraries=True)

driver_packages: set[str] = set()  # of every backend that has started
on_new_drivers: list[Callable[[], None]] = []
# `accelerator.selection` installs one function in each list, since lower layers cannot import it.
# The one for a `Target` is kept here so that `import opdeck` need not import the op builder.
traits_resolvers: list[Callable[[str], DeviceTraits]] = []
target_resolvers: list[Callable[[str | None], object]] = []


def add_drivers(packages: tuple[str, ...]) -> None:
    if not driver_packages.issuperset(packages):
        driver_packages.update(packages)
        for listener in on_new_drivers:
            listener()


@internals.constant_when_compiled
def is_eager(device_type: str) -> bool:
    """`traits_of(device_type).eager`, as a constant that torch.compile does not trace into."""
    return traits_of(device_type).eager


def traits_of(device_type: str) -> DeviceTraits:
    """Starts the device's backend if necessary. That need not be the chosen one."""
    return HOST_TRAITS if device_type in HOST_TYPES else traits_resolvers[0](device_type)


@cache
def is_functionalized(device: torch.device) -> bool:
    """Whether its views and writes exist only in torch's functionalization, as a lazy device's."""
    return device.type not in HOST_TYPES and internals.makes_functional_tensors(device)


def has_strided_memory(device: torch.device) -> bool:
    """Whether its tensors have an address and strides. Asking for those may otherwise crash."""
    return not (is_functionalized(device) or traits_of(device.type).compiles_steps)
