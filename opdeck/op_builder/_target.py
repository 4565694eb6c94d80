"""What the op builder is told about a device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Target:
    """A device type and the kinds of kernel it takes, best first.

    `kernels` holds a backend's own kernels as `{op: {operator: function}}`; they are tried before
    the technologies. `fingerprint` names the device model and driver, under which a kernel's check
    against the reference is remembered.
    """

    name: str
    device_type: str
    technologies: tuple[str, ...]
    kernels: Mapping[str, Mapping[str, Callable[..., Any]]] = field(default_factory=dict)
    fingerprint: Callable[[], str] = str
    is_capturing: Callable[[], bool] = bool
