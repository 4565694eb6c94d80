"""Moves rows between the host's tables and an LRU cache on the device.

The second stream only copies to and from staging tensors. The cache itself is read and written only
on the caller's stream, so the two never race.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck.accelerator import get_accelerator
from opdeck.embeddings.training.requests import by_feature
from opdeck.embeddings.training.trainable import TrainableEmbeddingBags

_PINNED = torch.iinfo(torch.int64).max
_ABSENT = -1


@dataclass(eq=False)
class Prefetched:
    """A request whose rows stay in the cache until they have stepped, or until it is dropped."""

    indices: Tensor  # on the device; they name cache slots, not rows
    offsets: Tensor
    scales: Tensor | None
    slots: dict[int, Tensor]  # the distinct ones of each table, on the host
    misses: int
    is_used: bool = False


class _Copy(NamedTuple):
    target: Tensor  # a table's rows or one of its moments, on the host or in the cache
    rows: Tensor
    values: Tensor


class _Fetch(NamedTuple):
    request: "weakref.ref[Prefetched]"
    sent: torch.Event
    copies: list[_Copy]
    request_tensors: tuple[Tensor, Tensor]


class RowCache:
    """Each table of `cache` holds some rows of `host`'s table, one in a slot. It starts empty."""

    def __init__(self, host: TrainableEmbeddingBags, cache: TrainableEmbeddingBags) -> None:
        self._host, self._cache = host, cache
        # For each table: the slot of each of its rows, and the row in each of its slots.
        self._slot_of = [_all_absent(len(table), torch.int32) for table in host.weights]
        self._row_of = [_all_absent(len(table), torch.int64) for table in cache.weights]
        self._last_use = [torch.zeros_like(rows) for rows in self._row_of]
        self._clock = 0
        self._host_steps = int(host.steps)  # when the two last agreed
        self._stream = get_accelerator().Stream()
        self._fetches: deque[_Fetch] = deque()
        self._write_backs: list[tuple[torch.Event, list[_Copy]]] = []
        self.open: weakref.WeakSet[Prefetched] = weakref.WeakSet()  # in flight, so not evictable

    def admit(self, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> Prefetched:
        """Starts to fetch a validated request's missing rows, and to write back evicted ones."""
        self._sync_with_host()
        features = by_feature(self._host.feature_table_map, indices.long(), offsets)
        parts: dict[int, list[Tensor]] = {}
        for table, rows in features:
            parts.setdefault(table, []).append(rows)
        wanted = {table: torch.cat(rows).unique() for table, rows in parts.items()}
        chosen = {table: self._choose_slots(table, rows) for table, rows in wanted.items()}

        # A row can only be evicted once its fetch is complete, even if its request was dropped.
        self._finish_write_back()
        self._finish_fetches(lambda request: request is None or request not in self.open)
        self._clock += 1
        evicted, fetched = [], []
        for table, (missing, slots) in chosen.items():
            evicted += self._evict(table, slots)
            self._slot_of[table][missing], self._row_of[table][slots] = slots.int(), missing
            if len(missing):
                fetched += [
                    _Copy(own, slots, host[missing]) for host, own in self._table_state(table)
                ]
        used = {table: self._slot_of[table][rows].long() for table, rows in wanted.items()}
        for table, slots in used.items():
            self._last_use[table][slots] = self._clock
        in_cache = torch.cat([self._slot_of[table][rows] for table, rows in features])
        misses = sum(len(missing) for missing, _ in chosen.values())

        with get_accelerator().stream(self._stream):
            fetched = [
                _Copy(own, _to_device(slots), _to_device(values)) for own, slots, values in fetched
            ]
            tensors = _to_device(in_cache), _to_device(offsets.clone())
            request = Prefetched(*tensors, scales, used, misses)
            self._fetches.append(_Fetch(weakref.ref(request), self._event(), fetched, tensors))
        self._start_write_back(evicted)
        self.open.add(request)
        return request

    def wait_for(self, request: Prefetched) -> None:
        self._finish_fetches(lambda other: other is request)

    def finish_copies(self) -> None:
        self._finish_fetches(lambda request: True)
        self._finish_write_back()

    def flush(self) -> None:
        """Writes every cached row to the host."""
        self._sync_with_host()
        self.finish_copies()
        for table, rows in enumerate(self._row_of):
            self._start_write_back(self._copies_to_host(table, (rows != _ABSENT).nonzero()[:, 0]))
            self._finish_write_back()
        self._host_steps = int(self._host.steps.copy_(self._cache.steps))

    def reload(self) -> None:
        """Reads every cached row from the host."""
        for table, rows in enumerate(self._row_of):
            slots = (rows != _ABSENT).nonzero()[:, 0]
            for host, own in self._table_state(table):
                own.index_copy_(0, _to_device(slots), _to_device(host[rows[slots]]))
        self._cache.steps.copy_(self._host.steps)
        self._host_steps = int(self._host.steps)

    def _sync_with_host(self) -> None:
        """Reloads the cache if the host's module has been trained directly since the last flush."""
        if int(self._host.steps) == self._host_steps:
            return
        if int(self._cache.steps) != self._host_steps:
            raise RuntimeError(
                "the cached tables and the host's module have both stepped since the last flush(), "
                "so one's rows would be lost: train them through the cache alone"
            )
        self._finish_fetches(lambda request: True)
        self._write_backs.clear()  # no step has changed them
        self.reload()

    def _choose_slots(self, table: int, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The rows that are missing, and a slot for each. It changes nothing."""
        slots, last_use = self._slot_of[table][rows], self._last_use[table].clone()
        for held in (slots[slots != _ABSENT].long(), *(other.slots[table] for other in self.open)):
            last_use[held] = _PINNED
        missing, free = rows[slots == _ABSENT], int((last_use != _PINNED).sum())
        if len(missing) > free:
            raise RuntimeError(
                f"table {table} needs {len(last_use) - free + len(missing)} rows at once for the "
                f"requests in flight, and cache_rows gives it {len(last_use)}"
            )
        return missing, last_use.topk(len(missing), largest=False, sorted=False).indices

    def _evict(self, table: int, slots: Tensor) -> list[_Copy]:
        slots = slots[self._row_of[table][slots] != _ABSENT]
        self._slot_of[table][self._row_of[table][slots]] = _ABSENT
        return self._copies_to_host(table, slots)

    def _copies_to_host(self, table: int, slots: Tensor) -> list[_Copy]:
        if not len(slots):
            return []
        rows, places = self._row_of[table][slots], _to_device(slots)
        return [
            _Copy(host, rows, own.index_select(0, places)) for host, own in self._table_state(table)
        ]

    def _start_write_back(self, copies: list[_Copy]) -> None:
        accelerator = get_accelerator()
        self._stream.wait_stream(accelerator.current_stream())
        with accelerator.stream(self._stream):
            _record_on_current_stream(*(copy.values for copy in copies))
            copies = [_Copy(host, rows, x.to("cpu", non_blocking=True)) for host, rows, x in copies]
            self._write_backs.append((self._event(), copies))

    def _finish_write_back(self) -> None:
        for event, copies in self._write_backs:
            event.synchronize()
            for host, rows, values in copies:
                host.index_copy_(0, rows, values)
        self._write_backs.clear()

    def _finish_fetches(self, is_due: Callable[[Prefetched | None], bool]) -> None:
        """Completes fetches in order, up to the last due one, which may need earlier ones' rows."""
        due = [n + 1 for n, fetch in enumerate(self._fetches) if is_due(fetch.request())]
        for _ in range(max(due, default=0)):
            fetch = self._fetches.popleft()
            get_accelerator().current_stream().wait_event(fetch.sent)
            _record_on_current_stream(*fetch.request_tensors)
            for own, slots, values in fetch.copies:
                _record_on_current_stream(slots, values)
                own.index_copy_(0, slots, values)

    def _event(self) -> torch.Event:
        event = get_accelerator().Event()
        event.record(self._stream)
        return event

    def _table_state(self, table: int) -> list[tuple[Tensor, Tensor]]:
        """The table's rows and moments: each on the host, and in the cache."""
        host, own = (module._table_state(table).values() for module in (self._host, self._cache))
        return list(zip(host, own, strict=True))


def _all_absent(size: int, dtype: torch.dtype) -> Tensor:
    return torch.full((size,), _ABSENT, dtype=dtype, device="cpu")


def _to_device(tensor: Tensor) -> Tensor:
    accelerator = get_accelerator()
    tensor = accelerator.pin_memory(tensor) if accelerator.supports("pinned_memory") else tensor
    return tensor.to(accelerator.current_device_name(), non_blocking=True)


def _record_on_current_stream(*tensors: Tensor) -> None:
    if (accelerator := get_accelerator()).supports("concurrent_streams"):
        for tensor in tensors:
            tensor.record_stream(accelerator.current_stream())
