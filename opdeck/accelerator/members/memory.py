"""Memory statistics and pinned buffers."""

from abc import abstractmethod
from typing import Any, TypeVar, cast

import torch
from torch.types import Device

from opdeck._utils.text import format_table

from ..errors import UnsupportedError
from ..protocols import Pinnable
from .devices import DeviceMembers

_Pinned = TypeVar("_Pinned", bound=Pinnable)


class MemoryMembers(DeviceMembers):
    @abstractmethod
    def memory_stats(self, device_index: Device = None, *, device: Device = None) -> dict[str, Any]:
        """The allocator's statistics, under torch's keys. It needs "memory_stats".

        There are at least "allocated_bytes.all.current" and "reserved_bytes.all.current", and
        their ".peak" counterparts if the device has "peak_memory".
        """

    @abstractmethod
    def reset_peak_memory_stats(
        self, device_index: Device = None, *, device: Device = None
    ) -> None:
        """Start a new peak from the current usage. It needs "peak_memory"."""

    @abstractmethod
    def empty_cache(self) -> None:
        """Release the allocator's unused memory. It needs "empty_cache"."""

    def available_memory(self, device_index: int | None = None) -> int:
        """The bytes that are still free on the device."""
        return max(0, self.total_memory(device_index) - self.memory_reserved(device_index))

    def mem_get_info(
        self, device_index: Device = None, *, device: Device = None
    ) -> tuple[int, int]:
        """The available and the total memory."""
        index = self._index(device_index, device)
        return self.available_memory(index), self.total_memory(index)

    def memory_allocated(self, device_index: Device = None, *, device: Device = None) -> int:
        """The bytes that tensors occupy. It needs "memory_stats"."""
        return self._memory("allocated_bytes.all.current", device_index, device)

    def memory_reserved(self, device_index: Device = None, *, device: Device = None) -> int:
        """The bytes that the allocator holds, in use or cached. It needs "memory_stats"."""
        return self._memory("reserved_bytes.all.current", device_index, device)

    def max_memory_allocated(self, device_index: Device = None, *, device: Device = None) -> int:
        """The peak of `memory_allocated()` since the last reset. It needs "peak_memory"."""
        self.require("peak_memory")
        return self._memory("allocated_bytes.all.peak", device_index, device)

    def max_memory_reserved(self, device_index: Device = None, *, device: Device = None) -> int:
        """The peak of `memory_reserved()` since the last reset. It needs "peak_memory"."""
        self.require("peak_memory")
        return self._memory("reserved_bytes.all.peak", device_index, device)

    def memory_cached(self, device_index: Device = None, *, device: Device = None) -> int:
        if device is not None:
            device_index = self._index(device_index, device)
        return self.memory_reserved(device_index)

    def max_memory_cached(self, device_index: Device = None, *, device: Device = None) -> int:
        if device is not None:
            device_index = self._index(device_index, device)
        return self.max_memory_reserved(device_index)

    def reset_max_memory_allocated(
        self, device_index: Device = None, *, device: Device = None
    ) -> None:
        if device is not None:
            device_index = self._index(device_index, device)
        self.reset_peak_memory_stats(device_index)

    reset_max_memory_cached = reset_max_memory_allocated

    def memory_summary(
        self, device_index: Device = None, abbreviated: bool = False, *, device: Device = None
    ) -> str:
        """A printable table of the memory statistics that the device has."""
        index = self._index(device_index, device)
        stats = self.memory_stats(index) if self.supports("memory_stats") else {}
        sizes = {
            f"{kind}, {moment}": stats[key]
            for kind in ("allocated", "reserved")
            for moment in ("current", "peak")
            if (key := f"{kind}_bytes.all.{moment}") in stats
        }
        sizes["total"] = self.total_memory(index)
        rows = [(name, f"{size / 2**20:,.1f} MiB") for name, size in sizes.items()]
        return format_table((self.device_name(index), "memory"), rows)

    def _memory(self, key: str, device_index: Device, device: Device) -> int:
        if device is not None:
            device_index = self._index(device_index, device)
        stats = self.memory_stats(device_index)
        if stats and key not in stats:
            raise UnsupportedError(f"the {self.name} backend's memory_stats() has no {key}")
        return int(stats[key]) if stats else 0  # torch's are empty until the device is first used

    def pin_memory(
        self, tensor: _Pinned, make_copy: bool = True, match_shape: bool = True
    ) -> _Pinned:
        """A host buffer for fast copies. It is page-locked if the device has "pinned_memory".

        Args:
            tensor: A CPU tensor, or a batch object with a `pin_memory()` method.
            make_copy: Copy the values. With False, the buffer's contents are undefined.
            match_shape: Keep the shape. With False, the buffer is one-dimensional.
        """
        if not isinstance(tensor, torch.Tensor):
            if not (hasattr(tensor, "pin_memory") and make_copy and match_shape):
                raise TypeError(f"expected a tensor to pin, not {type(tensor).__name__}")
            return tensor.pin_memory() if self.supports("pinned_memory") else tensor
        if tensor.device.type != "cpu":
            raise ValueError(f"only a CPU tensor can be pinned, and this one is on {tensor.device}")
        layout = torch.preserve_format if make_copy and match_shape else torch.contiguous_format
        buffer = self._empty_pinned(tensor, layout)
        if make_copy:
            buffer.copy_(tensor)
        return cast(_Pinned, buffer if match_shape else buffer.view(-1))

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is page-locked. It never is without "pinned_memory"."""
        return self.supports("pinned_memory") and tensor.is_pinned()

    def _empty_pinned(self, like: torch.Tensor, layout: torch.memory_format) -> torch.Tensor:
        pin = self.supports("pinned_memory")
        return torch.empty_like(like, memory_format=layout, pin_memory=pin)
