"""Streams for a device that runs everything in one order, so that every wait already holds."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch.types import Device

from opdeck.accelerator import TorchAccelerator
from opdeck.accelerator.protocols import EventLike, StreamLike


class HostEvent:
    """An event on a device whose work is done when the call returns."""

    def __init__(
        self,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> None:
        self.enable_timing = enable_timing
        self._time: float | None = None

    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def wait(self, stream: object = None) -> None:
        """Nothing is pending."""

    def synchronize(self) -> None:
        """Nothing is pending."""

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: HostEvent) -> float:
        """Milliseconds from this event to `end_event`."""
        if not (self.enable_timing and end_event.enable_timing):
            raise RuntimeError("both events must be made with enable_timing=True")
        if self._time is None or end_event._time is None:
            raise RuntimeError("both events must be recorded before elapsed_time()")
        return (end_event._time - self._time) * 1000


class _Current(threading.local):
    stream: StreamLike | None = None


_current = _Current()


class OrderedStream:
    """A handle on the device's only queue."""

    accelerator: SingleQueueAccelerator

    def __init__(self, device: Device = None, priority: int = 0) -> None:
        self.device: torch.device = self.accelerator.device(self.accelerator._index(device))
        self.priority = priority
        self._outer: list[StreamLike | None] = []

    def wait_stream(self, stream: object) -> None:
        """The queue is in order."""

    def wait_event(self, event: object) -> None:
        """The queue is in order."""

    def record_event(self, event: EventLike | None = None) -> EventLike:
        event = self.accelerator.Event() if event is None else event
        event.record()
        return event

    def query(self) -> bool:
        self.synchronize()  # the queue cannot be polled, and a polling loop must end
        return True

    def synchronize(self) -> None:
        self.accelerator.synchronize()

    def __enter__(self) -> OrderedStream:
        self._outer.append(_current.stream)
        _current.stream = self
        return self

    def __exit__(self, *exception: object) -> None:
        _current.stream = self._outer.pop()


class SingleQueueAccelerator(TorchAccelerator):
    """Code written for several streams runs correctly here, with no overlap."""

    @cached_property
    def _stream_type(self) -> type[OrderedStream]:
        return type("Stream", (OrderedStream,), {"accelerator": self})

    @cached_property
    def _default_stream(self) -> OrderedStream:
        return self._stream_type()

    @property
    def Stream(self) -> type[OrderedStream]:
        return self._stream_type

    @contextmanager
    def stream(self, stream: StreamLike | None) -> Iterator[None]:
        outer = _current.stream
        self.set_stream(stream)
        try:
            yield
        finally:
            _current.stream = outer

    def set_stream(self, stream: StreamLike | None) -> None:
        _current.stream = stream or _current.stream

    def current_stream(self, device_index: Device = None, *, device: Device = None) -> StreamLike:
        if device_index is not None or device is not None:
            self._index(device_index, device)
        return _current.stream or self._default_stream

    def default_stream(
        self, device_index: Device = None, *, device: Device = None
    ) -> OrderedStream:
        if device_index is not None or device is not None:
            self._index(device_index, device)
        return self._default_stream
