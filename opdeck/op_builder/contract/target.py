"""What the op builder is told about a device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from opdeck._utils.devices import target_resolvers

# The layouts of quantized weights, in order of preference.
WEIGHT_PACKINGS = ("tiles", "planes", "rows")


class Named(Protocol):
    """A `Technology`. That class depends on this module, so it cannot be imported here."""

    name: str


@dataclass(frozen=True)
class Target:
    """What a builder needs to know about a device. An accelerator makes one for its builders.

    Args:
        name: The backend's name. The choice of kernels is cached under it, so give targets that
            differ different names.
        device_type: The torch device type of the tensors, such as `"cpu"`.
        technologies: The kinds of kernel to try, best first. Each is a name such as `"cpp"` or
            `"triton"`, or a `Technology`. The reference always comes last.
        kernels: A backend's own kernels, as `{op: {operator: function}}`. They are tried first.
        fingerprint: Returns text that identifies the device model and its driver. Kernels are
            checked again when it changes.
        is_capturing: Returns whether a graph is being captured, during which no check may run.
        weight_packing: The layout of quantized weights: `"tiles"`, `"planes"` or `"rows"`. By
            default it is the one that the target's kernels read.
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
