"""Capabilities and devices. The other groups of members build on these."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.types import Device

from ..errors import UnsupportedError
from ..properties import DeviceProperties

CAPABILITIES = (
    "bf16",
    "collectives",
    "concurrent_streams",
    "empty_cache",
    "fp16",
    "fp64",
    "graph_pools",
    "graphs",
    "memory_stats",
    "peak_memory",
    "pinned_memory",
    "triton",
)


class DeviceMembers(ABC):
    name: str
    device_type: str

    @abstractmethod
    def has_capability(self, capability: str) -> bool:
        """Implements `supports()`. A backend overrides it for answers that depend on the card."""

    def supports(self, capability: str) -> bool:
        """Whether the device has a capability, which must be one of `CAPABILITIES`.

        - "fp16", "bf16", "fp64": it computes in that type.
        - "graphs": work can be captured and replayed. "graph_pools": graphs can share memory.
        - "memory_stats": it counts the memory in use. "peak_memory": it keeps a resettable peak.
        - "empty_cache": it can release cached memory.
        - "concurrent_streams": streams overlap. Otherwise they share one queue.
        - "pinned_memory": `pin_memory()` page-locks. Otherwise it returns an ordinary buffer.
        - "collectives": `torch.distributed` takes the device's tensors.
        - "triton": Triton kernels run.
        """
        if capability not in CAPABILITIES:
            raise ValueError(f"unknown capability {capability!r}: use {', '.join(CAPABILITIES)}")
        return bool(self.has_capability(capability))

    def require(self, capability: str) -> None:
        """Raise `UnsupportedError` unless the device has `capability`."""
        if not self.supports(capability):
            raise UnsupportedError(
                f"the {self.name} backend does not support {capability}: "
                f"ask supports({capability!r}) first"
            )

    def is_available(self) -> bool:
        return self.device_count() > 0

    @abstractmethod
    def device_count(self) -> int: ...

    @abstractmethod
    def current_device(self) -> int:
        """The index of the current device."""

    @abstractmethod
    def set_device(self, device_index: Device = None, *, device: Device = None) -> None:
        """Make a device the current one."""

    @abstractmethod
    def synchronize(self, device_index: Device = None, *, device: Device = None) -> None:
        """Wait for all the work on a device."""

    def device(self, device_index: Device = None, *, device: Device = None) -> torch.device:
        """A `torch.device`, as in DeepSpeed. For `torch.cuda.device`, see `use_device()`."""
        if device_index is None and device is None:
            return torch.device(self.device_type)
        return torch.device(self.device_type, self._index(device_index, device))

    def device_name(self, device_index: Device = None, *, device: Device = None) -> str:
        """The string of `device()`, such as "cuda" or "cuda:1"."""
        if device is not None:
            device_index = self._index(device_index, device)
        return str(self.device(device_index))

    def current_device_name(self) -> str:
        """The current device as a string for `to()` and `device=`, such as "cuda:0" or "cpu"."""
        return self.device_name(self.current_device())

    def device_model(self, device_index: int | None = None) -> str:
        """The hardware's own name, such as "NVIDIA H100"."""
        return self.name

    def get_device_name(self, device_index: Device = None, *, device: Device = None) -> str:
        """The same as `device_model()`, under torch's name."""
        return self.device_model(self._index(device_index, device))

    def get_device_properties(
        self, device_index: Device = None, *, device: Device = None
    ) -> DeviceProperties:
        """The device's `DeviceProperties`.

        An override may return any object with `total_memory`. It is converted for the caller.
        """
        index = self._index(device_index, device)
        major, minor = self.get_device_capability(index)
        return DeviceProperties(self.device_model(index), self.total_memory(index), major, minor)

    @abstractmethod
    def total_memory(self, device_index: int | None = None) -> int:
        """The device's memory, in bytes."""

    def get_device_capability(
        self, device_index: Device = None, *, device: Device = None
    ) -> tuple[int, int]:
        """CUDA's compute capability. It is (0, 0) elsewhere, so checks for a GPU feature fail."""
        if device_index is not None or device is not None:
            self._index(device_index, device)
        return 0, 0

    @contextmanager
    def use_device(self, device_index: Device = None, *, device: Device = None) -> Iterator[None]:
        """Make a device current inside a `with` block."""
        if device is not None:
            device_index = self._index(device_index, device)
        previous = self.current_device()
        self.set_device(device_index)
        try:
            yield
        finally:
            self.set_device(previous)

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is on this type of device, like `tensor.is_cuda`."""
        return tensor.device.type == self.device_type

    def is_initialized(self) -> bool:
        """Whether the device's runtime has started. Asking does not start it."""
        return True

    def lazy_call(self, callback: Callable[[], object]) -> None:
        """Run `callback` once the device is initialised, or now if it is."""
        callback()

    def _index(self, device_index: Device, device: Device = None) -> int:
        """The index that DeepSpeed's argument or torch's means, whichever was given."""
        if device is None:
            device = device_index
        elif device_index is not None:
            raise TypeError(
                f"give device or device_index, not both: got {device!r} and {device_index!r}"
            )
        if type(device) is int and device >= 0:
            return device
        if isinstance(device, str) and device.isdecimal():  # LOCAL_RANK, as it is found
            return int(device)
        if isinstance(device, (str, torch.device)):
            device = torch.device(device)
            if device.type != self.device_type:
                raise ValueError(f"expected a {self.device_type} device, not {device}")
            device = device.index
        if device is None or device == -1:  # -1 is a CPU tensor's get_device(), and "no local rank"
            return self.current_device()
        if not hasattr(device, "__index__") or device < 0:  # numpy's integers have that too
            raise ValueError(f"a device index is an integer from 0 up, not {device!r}")
        return operator.index(device)
