"""Finds out at run time what a device has, and offers `torch.accelerator` under CUDA's names.

torch has each `torch.accelerator` function whether or not the device implements it, so each is
tried once. A check also looks at its result, since a device may accept `pin_memory=True` and pin
nothing. Only an "unsupported" error counts as a missing feature. Any other error, such as a lost
device, is raised, and the check runs again next time.
"""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch

from opdeck._utils.torch_internals import without_modes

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

# torch raises a plain RuntimeError for what a device leaves out, so only the message tells. Part
# of a name does not count: another error may cite CachingHostAllocator.cpp or hostRegister().
_UNSUPPORTED = re.compile(r"\b(un)?(support|implement|register|allocator)", re.IGNORECASE)


def _stream_context(stream: torch.Stream | None) -> AbstractContextManager[object]:
    return nullcontext() if stream is None else stream


_STREAM_MEMBERS: dict[str, Callable[..., object]] = {
    "Stream": torch.Stream,
    "stream": _stream_context,
    "current_stream": torch.accelerator.current_stream,
    "set_stream": torch.accelerator.set_stream,
}


def counterpart(device_type: str, name: str) -> Callable[..., object] | None:
    """What does the job of `torch.cuda.<name>` on this device, if anything.

    torch has each function whether or not the device's C++ side implements it.
    """
    if name in _FUNCTIONS and _is_served(device_type):
        function, check = _FUNCTIONS[name]
        return getattr(torch.accelerator, function) if _works(check) else None
    if name in _STREAM_MEMBERS and _is_served(device_type) and _has_streams():
        return _STREAM_MEMBERS[name]
    if name == "Event" and _is_served(device_type) and _has_events():
        return torch.Event
    return None


@cache
def pins_memory(device_type: str) -> bool:
    """A device may take `pin_memory=True` and hand back ordinary memory."""
    return _is_served(device_type) and _passes(
        lambda: torch.empty(1, device="cpu", pin_memory=True).is_pinned()
    )


@cache
def computes_in(device: torch.device, dtype: torch.dtype) -> bool:
    """A device may accept a dtype and keep fewer bits, so this sum needs the lowest bit."""

    def adds(dtype: torch.dtype) -> bool:
        step = torch.finfo(dtype).eps
        total = torch.ones(1, dtype=dtype, device=device) + step
        return total.dtype == dtype and total.item() == 1 + step

    with without_modes():
        try:
            return adds(dtype)
        except (RuntimeError, TypeError) as error:
            if _is_fault(error):
                raise
        adds(torch.float32)  # the message varies by vendor, but a broken device fails here too
        return False


def _is_served(device_type: str) -> bool:
    """`torch.accelerator` knows one type of device in a process, and never the CPU."""
    served = torch.accelerator.current_accelerator()
    return served is not None and served.type == device_type


@cache
def _works(function: str) -> bool:
    def call() -> bool:
        torch.accelerator.current_device_index()  # it starts the device, or the rest do nothing
        getattr(torch.accelerator, function)()
        return True

    return hasattr(torch.accelerator, function) and _passes(call)  # torch 2.8 has none for memory


@cache
def _has_streams() -> bool:
    return _passes(lambda: torch.Stream().stream_id != torch.accelerator.current_stream().stream_id)


@cache
def _has_events() -> bool:
    def record_and_poll() -> bool:
        torch.accelerator.current_stream().record_event().query()
        return True

    return _passes(record_and_poll)


def _passes(check: Callable[[], bool]) -> bool:
    try:
        with without_modes():
            return check()
    except NotImplementedError:
        return False
    except RuntimeError as error:
        if _is_fault(error) or not _UNSUPPORTED.search(str(error)):
            raise
        return False


def _is_fault(error: Exception) -> bool:
    return isinstance(error, (torch.OutOfMemoryError, torch.AcceleratorError))
