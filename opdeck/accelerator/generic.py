"""`torch.accelerator` under `torch.cuda`'s names, for a device whose own module lacks them.

The module comes first because its objects have the vendor's further members, such as `cuda_stream`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch

# For each name: `torch.accelerator`'s function, and a harmless one that fails where that would.
_FUNCTIONS = {
    "current_device": ("current_device_index", "current_device_index"),
    "set_device": ("set_device_index", "current_device_index"),
    "synchronize": ("synchronize", "synchronize"),
    "memory_stats": ("memory_stats", "memory_stats"),
    "reset_peak_memory_stats": ("reset_peak_memory_stats", "memory_stats"),
    "empty_cache": ("empty_cache", "memory_stats"),
    "mem_get_info": ("get_memory_info", "get_memory_info"),
}


def _stream_context(stream: torch.Stream | None) -> AbstractContextManager[object]:
    return nullcontext() if stream is None else stream


_STREAM_MEMBERS: dict[str, Callable[..., object]] = {
    "Stream": torch.Stream,
    "Event": torch.Event,
    "stream": _stream_context,
    "current_stream": torch.accelerator.current_stream,
    "set_stream": torch.accelerator.set_stream,
}


def counterpart(device_type: str, name: str) -> Callable[..., object] | None:
    """What does the job of `torch.cuda.<name>` on this device, if anything.

    torch has each function whether or not the device's C++ side implements it, so it is tried once.
    """
    if name in _FUNCTIONS and _is_served(device_type):
        function, trial = _FUNCTIONS[name]
        return getattr(torch.accelerator, function) if _works(trial) else None
    if name in _STREAM_MEMBERS and _is_served(device_type) and _has_streams():
        return _STREAM_MEMBERS[name]
    return None


def _is_served(device_type: str) -> bool:
    """`torch.accelerator` knows one type of device in a process, and never the CPU."""
    served = torch.accelerator.current_accelerator()
    return served is not None and served.type == device_type


@cache
def _works(function: str) -> bool:
    if not hasattr(torch.accelerator, function):  # torch 2.8 has none for memory
        return False
    try:
        getattr(torch.accelerator, function)()
    except RuntimeError:
        return False
    return True


@cache
def _has_streams() -> bool:
    try:
        return torch.Stream().stream_id != torch.accelerator.current_stream().stream_id
    except RuntimeError:
        return False
