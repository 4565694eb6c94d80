"""Memory figures and pinned buffers."""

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
        """At least `{allocated,reserved}_bytes.all.current`, and `.peak` with "peak_memory"."""

    @abstractmethod
    def reset_peak_memory_stats(
        self, device_index: Device = None, *, device: Device = None
    ) -> None: ...

    @abstractmethod
    def empty_cache(self) -> None: ...

    def available_memory(self, device_index: int | None = None) -> int:
        return max(0, self.total_memory(device_index) - self.memory_reserved(device_index))

    def mem_get_info(
        self, device_index: Device = None, *, device: Device = None
    ) -> tuple[int, int]:
        """The available and the total memory."""
        index = self._index(device_index, device)
        return self.available_memory(index), self.total_memory(index)

    def memory_allocated(self, device_index: Device = None, *, device: Device = None) -> int:
        return self._memory("allocated_bytes.all.current", device_index, device)

    def memory_reserved(self, device_index: Device = None, *, device: Device = None) -> int:
        return self._memory("reserved_bytes.all.current", device_index, device)

    def max_memory_allocated(self, device_index: Device = None, *, device: Device = None) -> int:
        self.require("peak_memory")
        return self._memory("allocated_bytes.all.peak", device_index, device)

    def max_memory_reserved(self, device_index: Device = None, *, device: Device = None) -> int:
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
        """A table of the figures that the device has, for people to read."""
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
        """A host buffer for fast copies, page-locked where the device has "pinned_memory".

        By default it is a copy in the same memory format, and a batch with `pin_memory()` will do.
        With `make_copy=False` its contents are undefined; with `match_shape=False` it is flat.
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
        return self.supports("pinned_memory") and tensor.is_pinned()

    def _empty_pinned(self, like: torch.Tensor, layout: torch.memory_format) -> torch.Tensor:
        pin = self.supports("pinned_memory")
        return torch.empty_like(like, memory_format=layout, pin_memory=pin)
