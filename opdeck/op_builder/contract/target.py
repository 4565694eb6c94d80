"""What the op builder is told about a device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from opdeck._utils.devices import target_resolvers

# Where a target's kernels read several, it takes the first.
WEIGHT_PACKINGS = ("tiles", "planes", "rows")


class Named(Protocol):
    """A `Technology`, which is defined over ops, and so cannot be imported under them."""

    name: str


@dataclass(frozen=True)
class Target:
    """A device type and the kinds of kernel it takes, best first: each a name or a `Technology`.

    `kernels` holds a backend's own kernels as `{op: {operator: function}}`; they are tried before
    the technologies. `fingerprint` names the device model and driver, under which a kernel's check
    against the reference is remembered. `weight_packing` is how it stores quantized weights.
    """

    name: str
    device_type: str
    technologies: tuple[str | Named, ...]
    kernels: Mapping[str, Mapping[str, Callable[..., Any]]] = field(default_factory=dict)
    fingerprint: Callable[[], str] = str
    is_capturing: Callable[[], bool] = bool
    weight_packing: str | None = None


def target_for(device_type: str | None) -> Target:
    """The target of tensors on that device, or of the current accelerator."""
    return target_resolvers[0](device_type)  # type: ignore[return-value]
