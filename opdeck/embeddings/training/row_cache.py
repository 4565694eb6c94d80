"""Moves rows between the host's tables and a cache on the device, least recently used first out.

The second stream only copies to and from staging tensors. The cache itself is touched on the
caller's stream alone, so the two never race.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck.accelerator import get_accelerator

from .requests import by_feature
from .trainable import TrainableEmbeddingBags

_NEVER = torch.iinfo(torch.int64).max
_ABSENT = -1


@dataclass(eq=False)
class Prefetched:
    """A request whose rows stay in the cache until they have stepped, or until it is dropped."""

    indices: Tensor  # on the device, and of slots in place of rows
    offsets: Tensor
    scales: Tensor | None
    slots: dict[int, Tensor]  # the distinct ones of each table, on the host
    misses: int
    is_used: bool = False


class _Copy(NamedTuple):
    target: Tensor  # a table's rows or one of its moments, on the host or in the cache
    rows: Tensor
    values: Tensor


class _Arrival(NamedTuple):
    request: "weakref.ref[Prefetched]"
    sent: torch.Event
    copies: list[_Copy]
    request_tensors: tuple[Tensor, Tensor]


class RowCache:
    """Each table of `cache` has some rows of `host`'s, in slots. It starts empty."""

    def __init__(self, host: TrainableEmbeddingBags, cache: TrainableEmbeddingBags) -> None:
        self._host, self._cache = host, cache
        self._slot_of = [torch.full((len(t),), _ABSENT, dtype=torch.int32) for t in host.weights]
        self._row_of = [torch.full((len(table),), _ABSENT) for table in cache.weights]
        self._last_use = [torch.zeros_like(rows) for rows in self._row_of]
        self._clock = 0
        self._host_steps = int(host.steps)  # when the two last agreed
        self._stream = get_accelerator().Stream()
        self._arriving: deque[_Arrival] = deque()
        self._leaving: list[tuple[torch.Event, list[_Copy]]] = []
        self.open: weakref.WeakSet[Prefetched] = weakref.WeakSet()  # their rows may not leave

    def admit(self, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> Prefetched:
        """Starts to copy the rows that a checked request misses, and those that make room."""
        self._follow_host()
        features = by_feature(self._host.feature_table_map, indices.long(), offsets)
        parts: dict[int, list[Tensor]] = {}
        for table, rows in features:
            parts.setdefault(table, []).append(rows)
        wanted = {table: torch.cat(rows).unique() for table, rows in parts.items()}
        rooms = {table: self._room_for(table, rows) for table, rows in wanted.items()}

        # A row that is to leave must have arrived, even if its request was dropped.
        self._finish_leaving()
        self._finish_arriving(lambda request: request is None or request not in self.open)
        self._clock += 1
        leaving, arriving = [], []
        for table, (missing, slots) in rooms.items():
            leaving += self._evict(table, slots)
            self._slot_of[table][missing], self._row_of[table][slots] = slots.int(), missing
            if len(missing):
                arriving += [_Copy(own, slots, host[missing]) for host, own in self._arrays(table)]
        used = {table: self._slot_of[table][rows].long() for table, rows in wanted.items()}
        for table, slots in used.items():
            self._last_use[table][slots] = self._clock
        in_cache = torch.cat([self._slot_of[table][rows] for table, rows in features])
        misses = sum(len(missing) for missing, _ in rooms.values())

        with get_accelerator().stream(self._stream):
            arriving = [_Copy(own, _sent(slots), _sent(values)) for own, slots, values in arriving]
            tensors = _sent(in_cache), _sent(offsets.clone())
            request = Prefetched(*tensors, scales, used, misses)
            self._arriving.append(_Arrival(weakref.ref(request), self._event(), arriving, tensors))
        self._start_leaving(leaving)
        self.open.add(request)
        return request

    def wait_for(self, request: Prefetched) -> None:
        self._finish_arriving(lambda other: other is request)

    def finish_copies(self) -> None:
        self._finish_arriving(lambda request: True)
        self._finish_leaving()

    def flush(self) -> None:
        """Writes every cached row to the host."""
        self._follow_host()
        self.finish_copies()
        for table, rows in enumerate(self._row_of):
            self._start_leaving(self._copies_to_host(table, (rows != _ABSENT).nonzero()[:, 0]))
            self._finish_leaving()
        self._host_steps = int(self._host.steps.copy_(self._cache.steps))

    def reload(self) -> None:
        """Reads every cached row from the host."""
        for table, rows in enumerate(self._row_of):
            slots = (rows != _ABSENT).nonzero()[:, 0]
            for host, own in self._arrays(table):
                own.index_copy_(0, _sent(slots), _sent(host[rows[slots]]))
        self._cache.steps.copy_(self._host.steps)
        self._host_steps = int(self._host.steps)

    def _follow_host(self) -> None:
        """The host's module may have been trained by itself since the last flush."""
        if int(self._host.steps) == self._host_steps:
            return
        if int(self._cache.steps) != self._host_steps:
            raise RuntimeError(
                "the cached tables and the host's module have both stepped since the last flush(), "
                "so one's rows would be lost: train them through the cache alone"
            )
        self._finish_arriving(lambda request: True)
        self._leaving.clear()  # no step has changed them
        self.reload()

    def _room_for(self, table: int, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The rows that are missing, and a slot for each. It changes nothing."""
        slots, ages = self._slot_of[table][rows], self._last_use[table].clone()
        for held in (slots[slots != _ABSENT].long(), *(other.slots[table] for other in self.open)):
            ages[held] = _NEVER
        missing, free = rows[slots == _ABSENT], int((ages != _NEVER).sum())
        if len(missing) > free:
            raise RuntimeError(
                f"table {table} needs {len(ages) - free + len(missing)} rows at once for the "
                f"requests in flight, and cache_rows gives it {len(ages)}"
            )
        return missing, ages.topk(len(missing), largest=False, sorted=False).indices

    def _evict(self, table: int, slots: Tensor) -> list[_Copy]:
        slots = slots[self._row_of[table][slots] != _ABSENT]
        self._slot_of[table][self._row_of[table][slots]] = _ABSENT
        return self._copies_to_host(table, slots)

    def _copies_to_host(self, table: int, slots: Tensor) -> list[_Copy]:
        if not len(slots):
            return []
        rows, places = self._row_of[table][slots], _sent(slots)
        return [_Copy(host, rows, own.index_select(0, places)) for host, own in self._arrays(table)]

    def _start_leaving(self, copies: list[_Copy]) -> None:
        accelerator = get_accelerator()
        self._stream.wait_stream(accelerator.current_stream())
        with accelerator.stream(self._stream):
            _used_here(*(copy.values for copy in copies))
            copies = [_Copy(host, rows, x.to("cpu", non_blocking=True)) for host, rows, x in copies]
            self._leaving.append((self._event(), copies))

    def _finish_leaving(self) -> None:
        for event, copies in self._leaving:
            event.synchronize()
            for host, rows, values in copies:
                host.index_copy_(0, rows, values)
        self._leaving.clear()

    def _finish_arriving(self, is_due: Callable[[Prefetched | None], bool]) -> None:
        """In order, up to the last request that is due: it may count on an earlier one's rows."""
        due = [n + 1 for n, arrival in enumerate(self._arriving) if is_due(arrival.request())]
        for _ in range(max(due, default=0)):
            arrival = self._arriving.popleft()
            get_accelerator().current_stream().wait_event(arrival.sent)
            _used_here(*arrival.request_tensors)
            for own, slots, values in arrival.copies:
                _used_here(slots, values)
                own.index_copy_(0, slots, values)

    def _event(self) -> torch.Event:
        event = get_accelerator().Event()
        event.record(self._stream)
        return event

    def _arrays(self, table: int) -> list[tuple[Tensor, Tensor]]:
        """The table's rows and moments: each on the host, and in the cache."""
        host, own = (module._arrays(table).values() for module in (self._host, self._cache))
        return list(zip(host, own, strict=True))


def _sent(tensor: Tensor) -> Tensor:
    accelerator = get_accelerator()
    tensor = accelerator.pin_memory(tensor) if accelerator.supports("pinned_memory") else tensor
    return tensor.to(accelerator.current_device_name(), non_blocking=True)


def _used_here(*tensors: Tensor) -> None:
    if (accelerator := get_accelerator()).supports("concurrent_streams"):
        for tensor in tensors:
            tensor.record_stream(accelerator.current_stream())
