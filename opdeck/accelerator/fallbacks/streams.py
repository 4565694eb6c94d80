"""Streams and events for a device that runs everything on one queue.

A wait within the device is always satisfied. A wait for another device blocks the host. Streams and
events are replaced together, since a vendor's event does not accept these streams.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch.types import Device

from ..abstract import Accelerator
from ..events import HostEvent
from ..protocols import EventLike, StreamLike

# A stream's device, the stream that was current there, and the device that was current.
_Switch = tuple[torch.device, StreamLike | None, torch.device]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.current: dict[torch.device, StreamLike | None] = {}
        self.open_blocks: list[_Switch] = []


_thread = _ThreadState()


def _wait_for(other: StreamLike | EventLike) -> None:
    """A stream of `torch.cpu` has no `synchronize`, and gives None for an event."""
    if synchronize := getattr(other, "synchronize", None):
        synchronize()


class OrderedStream:
    """A handle on a device's only queue."""

    fallback: FallbackStreams

    def __init__(self, device: Device = None, priority: int = 0) -> None:
        accelerator = self.fallback.accelerator
        self.device = accelerator.device(accelerator._index(device))
        self.priority = priority

    def wait_stream(self, stream: StreamLike) -> None:
        if not (isinstance(stream, OrderedStream) and stream.device == self.device):
            _wait_for(stream)

    def wait_event(self, event: EventLike) -> None:
        is_own = type(event) is HostEvent or isinstance(event, self.fallback.accelerator.Event)
        if not (is_own and getattr(event, "device", self.device) == self.device):
            _wait_for(event)

    def record_event(self, event: EventLike | None = None) -> EventLike:
        event = self.fallback.accelerator.Event() if event is None else event
        if isinstance(event, WaitingEvent):
            event.record(self)
        else:  # a vendor's event does not accept this stream
            event.record()
        return event

    def query(self) -> bool:
        self.synchronize()  # the queue cannot be polled, and a polling loop must end
        return True

    def synchronize(self) -> None:
        self.fallback.accelerator.synchronize(self.device.index)

    def __enter__(self) -> OrderedStream:
        _thread.open_blocks.append(self.fallback.switch(self))
        return self

    def __exit__(self, *exception: object) -> None:
        self.fallback.switch_back(*_thread.open_blocks.pop())


class WaitingEvent(HostEvent):
    """Waits for the whole device. With timing enabled, it also waits when it is recorded."""

    fallback: FallbackStreams
    device: torch.device | None = None
    _is_pending = False

    def record(self, stream: object = None) -> None:
        self.device, self._is_pending = self.fallback.resolve(getattr(stream, "device", None)), True
        if self.enable_timing:
            self.synchronize()
        super().record(stream)

    def wait(self, stream: object = None) -> None:
        stream = self.fallback.accelerator.current_stream() if stream is None else stream
        if not (isinstance(stream, OrderedStream) and stream.device == self.device):
            self.synchronize()

    def synchronize(self) -> None:
        if self.device and self._is_pending:
            self.fallback.accelerator.synchronize(self.device.index)
            self._is_pending = False

    def query(self) -> bool:
        self.synchronize()
        return True


class _DefaultStreams(dict[torch.device, OrderedStream]):
    def __init__(self, stream_type: type[OrderedStream]) -> None:
        self._stream_type = stream_type

    def __missing__(self, device: torch.device) -> OrderedStream:
        return self.setdefault(device, self._stream_type(device))


class FallbackStreams:
    """An accelerator's stream and event types, and each of its devices' default stream."""

    thread = _thread

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.Stream: type[OrderedStream] = type("Stream", (OrderedStream,), {"fallback": self})
        self.Event: type[HostEvent] = HostEvent
        if not accelerator.is_synchronized_device():
            self.Event = type("Event", (WaitingEvent,), {"fallback": self})
        self.defaults = _DefaultStreams(self.Stream)
        # A device that takes no index is the process's only one.
        self.only_device = first if (first := accelerator.device(0)).index is None else None

    def resolve(self, device_index: Device = None, device: Device = None) -> torch.device:
        return self.accelerator.device(self.accelerator._index(device_index, device))

    def switch(self, stream: StreamLike) -> _Switch:
        """Makes it current. As on CUDA, its device becomes the current one too."""
        device = self.only_device or self.resolve(getattr(stream, "device", None))
        outer_device, outer = self.only_device or self.resolve(), _thread.current.get(device)
        if device != outer_device:
            self.accelerator.set_device(device.index)
        _thread.current[device] = None if stream is self.defaults.get(device) else stream
        return device, outer, outer_device

    def switch_back(
        self, device: torch.device, outer: StreamLike | None, outer_device: torch.device
    ) -> None:
        _thread.current[device] = outer
        if device != outer_device:
            self.accelerator.set_device(outer_device.index)

    def using(self, stream: StreamLike | None) -> AbstractContextManager[object]:
        if stream is None:
            return nullcontext()
        return stream if isinstance(stream, OrderedStream) else self._using_another(stream)

    @contextmanager
    def _using_another(self, stream: StreamLike) -> Iterator[None]:
        """A vendor's stream counts as current, and the work stays on the one queue."""
        switch = self.switch(stream)
        try:
            yield
        finally:
            self.switch_back(*switch)
