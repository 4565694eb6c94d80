"""Times a call's work on the device, without the host's time to queue it."""

from collections.abc import Callable

import torch

Clock = Callable[[Callable[[], object]], float]  # makes the call, and gives its seconds

_FILLER_BYTES = 64 * 2**20  # about the largest of the GPUs' second-level caches
_MOST_FILLS = 256


def has_clock(device: torch.device) -> bool:
    """The CPU has none: there, a GPU's kernel is only interpreted or compiled."""
    event = getattr(getattr(torch, device.type, None), "Event", None)
    return device.type != "cpu" and hasattr(event, "elapsed_time")


class DeviceClock:
    """Times calls on the current stream of the current device.

    A small kernel ends sooner than Python can queue the next. So the device first fills a buffer,
    for as long as the host needs to get ahead. That also flushes its cache, as a model's other
    layers would.
    """

    def __init__(self, device: torch.device) -> None:
        self._event = torch.get_device_module(device.type).Event
        self._filler = torch.empty(_FILLER_BYTES, dtype=torch.uint8, device=device)
        self._fills = 1

    def __call__(self, call: Callable[[], object]) -> float:
        while True:
            start, end = (self._event(enable_timing=True) for _ in range(2))
            for _ in range(self._fills):
                self._filler.zero_()
            start.record()
            call()
            end.record()
            host_was_ahead = not start.query()
            end.synchronize()  # a wait for the whole device would break another thread's capture
            if host_was_ahead or self._fills >= _MOST_FILLS:
                return start.elapsed_time(end) / 1000
            self._fills *= 2
