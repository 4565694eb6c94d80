"""Streams and events, as vector clocks.

An op's values are computed at once, but it counts as pending until the host has waited for it,
and as concurrent with every op on another stream that no wait puts before or after it. So a
missing wait is found on every run, and not only when a race is lost.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from opdeck._utils import torch_internals as internals
from opdeck.accelerator.events import HostEvent

from . import captures

Clock = dict[int, int]  # how many of each stream's ops come before this point
Device = int | str | torch.device | None

lock = threading.RLock()
_finished: Clock = {}  # what the host has waited for
_launched: dict[int, Clock] = defaultdict(dict)  # by device
_deliveries: list[tuple[int, int, object, Callable[[], object]]] = []
_stream_ids = itertools.count()

DEVICES = 8


class _Current(threading.local):
    def __init__(self) -> None:
        self.device = 0
        self.streams: dict[int, Stream] = {}


_current = _Current()


def index_of(device: Device = None) -> int:
    """Of a device given in any of torch's ways, where no index means the current one."""
    index = device if isinstance(device, int | None) else torch.device(device).index
    if index is None or index == -1:
        return _current.device
    if not 0 <= index < DEVICES:
        raise RuntimeError(f"there is no sim:{index}: a process has {DEVICES} simulated devices")
    return index


def select(device: Device) -> None:
    _current.device = index_of(device)


@contextmanager
def working_on(device: Device) -> Iterator[None]:
    """An operator runs on its tensors' device, whichever is current."""
    with lock:
        outer = _current.device
        select(device)
        try:
            yield
        finally:
            select(outer)


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0) -> Stream:
        if not isinstance(device, int | None) and torch.device(device).type != "sim":
            raise ValueError(f"expected a sim device, not {device}")
        kind = internals.ADDED_DEVICE_TYPE
        identity = {
            "stream_id": next(_stream_ids),
            "device_index": index_of(device),
            "device_type": kind,
        }
        return super().__new__(cls, **identity)

    def __init__(self, device: Device = None, priority: int = 0) -> None:
        self.priority = priority
        self._clock: Clock = {}
        self._outer: list[Stream] = []
        self._polled: Clock | None = None

    def __repr__(self) -> str:
        return name_of(self.stream_id)

    def __enter__(self) -> Stream:
        self._outer.append(current_stream(self.device_index))
        set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        set_stream(self._outer.pop())

    def wait_event(self, event: Event | torch.Event) -> None:
        # torch's own event does not know when it was recorded, so it stands for all earlier work.
        clock = event._clock if isinstance(event, Event) else _launched[self.device_index]
        _merge(self._clock, clock)

    def wait_stream(self, stream: torch.Stream) -> None:
        _merge(self._clock, _as_stream(stream)._clock)

    def record_event(self, event: Event | None = None) -> Event:  # type: ignore[override]
        event = Event() if event is None else event
        event.record(self)
        return event

    def query(self) -> bool:
        return _poll(self)

    def synchronize(self) -> None:
        _finish(self._clock)

    def launch(self) -> int:
        """Count one more op, and return its number."""
        captures.check_launch(self.stream_id)
        tick = self._clock[self.stream_id] = self._clock.get(self.stream_id, 0) + 1
        _launched[self.device_index][self.stream_id] = tick
        return tick

    def follows(self, stream_id: int, tick: int) -> bool:
        """Whether this stream's next op is sure to run after that one."""
        return self._clock.get(stream_id, 0) >= tick or is_finished(stream_id, tick)


class Event(HostEvent):
    _clock: Clock = {}  # noqa: RUF012 (replaced, never changed)
    _polled: Clock | None = None

    def record(self, stream: object = None) -> None:
        self._clock = dict(_as_stream(stream)._clock)
        self._time = time.perf_counter()

    def wait(self, stream: object = None) -> None:
        _as_stream(stream).wait_event(self)

    def query(self) -> bool:
        return _poll(self)

    def synchronize(self) -> None:
        _finish(self._clock)

    def elapsed_time(self, end_event: HostEvent) -> float:
        elapsed = super().elapsed_time(end_event)
        assert isinstance(end_event, Event)
        if not (_is_done(self._clock) and _is_done(end_event._clock)):
            raise RuntimeError("both events must have completed: synchronize the later one first")
        return elapsed


_defaults = [Stream(index) for index in range(DEVICES)]


def default_stream(device: Device = None) -> Stream:
    return _defaults[index_of(device)]


def current_stream(device: Device = None) -> Stream:
    return _current.streams.get(index_of(device)) or default_stream(device)


def set_stream(stream: torch.Stream) -> None:
    own = _as_stream(stream)
    _current.streams[own.device_index] = own
    keep_backward_on_this_thread()


def keep_backward_on_this_thread() -> None:
    """Autograd's own thread would not know this one's current stream."""
    internals.thread_backward(False)


def synchronize(device: Device = None) -> None:
    captures.check_device_wait(index_of(device))
    _finish(_launched[index_of(device)])


def name_of(stream_id: int) -> str:
    if stream_id >= DEVICES:
        return f"stream {stream_id - DEVICES + 1}"
    return f"sim:{stream_id}'s default stream" if stream_id else "the default stream"


def is_finished(stream_id: int, tick: int) -> bool:
    return _finished.get(stream_id, 0) >= tick


def deliver_later(destination: object, delivery: Callable[[], object]) -> None:
    """Call `delivery` when the host has waited for the current stream's last op."""
    stream = current_stream()
    _deliveries.append((stream.stream_id, stream._clock[stream.stream_id], destination, delivery))


def deliver(destination: object = None) -> None:
    """Make the deliveries that have finished, and all those to `destination`."""
    pending, _deliveries[:] = _deliveries[:], []
    for entry in pending:
        stream_id, tick, to, delivery = entry
        if to is destination or is_finished(stream_id, tick):
            delivery()
        else:
            _deliveries.append(entry)


def _as_stream(stream: object) -> Stream:
    if stream is None:
        return current_stream()
    if isinstance(stream, Stream):
        return stream
    if isinstance(stream, torch.Stream) and stream.device.type == "sim":
        return default_stream(stream.device_index)  # the only one that `torch.Stream()` can make
    raise TypeError(f"expected a sim stream, not {stream!r}")


def _merge(clock: Clock, other: Clock) -> None:
    with lock:
        for stream_id, tick in list(other.items()):
            clock[stream_id] = max(clock.get(stream_id, 0), tick)


def _is_done(clock: Clock) -> bool:
    return all(is_finished(*entry) for entry in list(clock.items()))


def _finish(clock: Clock) -> None:
    captures.check_unsafe_call("the host cannot wait for the device")
    with lock:
        _merge(_finished, clock)
        deliver()


def _poll(point: Stream | Event) -> bool:
    """Work counts as running at the first query, and as done at the next one."""
    if point._polled is not None:
        _finish(point._polled)
    point._polled = dict(point._clock)
    return _is_done(point._clock)
