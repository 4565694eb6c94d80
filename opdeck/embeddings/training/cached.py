"""Trainable tables in host memory, with their hot rows on the device.

The second stream only copies to and from staging tensors. The cache itself is touched on the
caller's stream alone, so the two never race.
"""

import weakref
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdeck.accelerator import get_accelerator
from opdeck.ops.embedding.operators import batch_size

from .backward_pass import is_in_backward
from .interop.replicas import refuse_replicas
from .lookup import Stepping, look_up
from .requests import by_feature, check_request
from .trainable import TrainableEmbeddingBags, outside_graphs
from .wrapper import Wrapper

_NEVER = torch.iinfo(torch.int64).max
_Copy = tuple[Tensor, Tensor, Tensor]  # an array, some of its rows, and their values


@dataclass(eq=False)
class Prefetched:
    """A request whose rows stay in the cache until they have stepped, or until it is dropped."""

    slots: dict[int, Tensor]
    tensors: list[Any] = field(default_factory=list)
    is_used: bool = False


class CachedEmbeddingBags(Wrapper):
    """Trains `host`, which is on the CPU, through `cache_rows` rows of each table on the device.

    The rows least recently used make room. Requests stay on the host. `flush()` brings `host` up
    to date. `hits` and `misses` count each request's distinct rows.
    """

    _WHOLE = "_host"
    _host: TrainableEmbeddingBags

    def __init__(self, host: TrainableEmbeddingBags, cache_rows: int) -> None:
        if not host.steps.is_cpu or cache_rows < 1:
            raise ValueError("the tables must be on the CPU, and cache_rows at least 1")
        shapes = [(min(len(table), cache_rows), table.shape[1]) for table in host.weights]
        super().__init__(host._like(shapes, device=get_accelerator().current_device_name()), host)
        self.hits = self.misses = self._clock = 0
        self._slot_of = [torch.full((len(t),), -1, dtype=torch.int32) for t in host.weights]
        self._row_of = [torch.full((rows,), -1) for rows, _ in shapes]
        self._last_use = [torch.zeros(rows, dtype=torch.int64) for rows, _ in shapes]
        self._start_idle()

    def _start_idle(self) -> None:
        self._stream, self._host_steps = get_accelerator().Stream(), int(self._host.steps)
        self._open: weakref.WeakSet[Prefetched] = weakref.WeakSet()
        self._arriving: deque[tuple[Any, Any, list[_Copy], list[Any]]] = deque()
        self._leaving: list[tuple[Any, list[_Copy]]] = []

    def __getstate__(self) -> dict[str, Any]:
        """Requests under way stay with this module."""
        self.flush()
        busy = ("_stream", "_open", "_arriving", "_leaving")
        return {key: value for key, value in super().__getstate__().items() if key not in busy}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_idle()

    def prefetch(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Prefetched:
        """Starts to copy the missing rows. Call the module with the result."""
        host, accelerator = self._host, get_accelerator()
        if not (indices.is_cpu and offsets.is_cpu):
            raise ValueError("indices and offsets must be on the CPU, where the cache is planned")
        is_pooled = host.pooling != "none"
        batch_size(len(host.feature_table_map), indices, offsets, per_sample_weights, is_pooled)
        check_request(host._tables(), host.feature_table_map, indices, offsets)
        self._follow_host()
        owned = by_feature(host.feature_table_map, indices.long(), offsets)
        parts: dict[int, list[Tensor]] = {}
        for table, rows in owned:
            parts.setdefault(table, []).append(rows)
        wanted = {table: torch.cat(rows).unique() for table, rows in parts.items()}
        plans = {table: self._room_for(table, rows) for table, rows in wanted.items()}

        # A row that is to leave must have arrived, even if its request was dropped.
        self._finish_leaving()
        self._finish_arriving(lambda request: request is None or request not in self._open)
        self._clock += 1
        leaving, arriving = [], []
        for table, (missing, slots) in plans.items():
            leaving += self._take_out(table, slots)
            self._slot_of[table][missing], self._row_of[table][slots] = slots.int(), missing
            pairs = self._array_pairs(table)
            arriving += [(cache, slots, rows[missing]) for rows, cache in pairs if len(missing)]
            self.misses += len(missing)
            self.hits += len(wanted[table]) - len(missing)
        request = Prefetched({t: self._slot_of[t][rows].long() for t, rows in wanted.items()})
        for table, slots in request.slots.items():
            self._last_use[table][slots] = self._clock
        in_cache = torch.cat([self._slot_of[table][rows] for table, rows in owned])

        with accelerator.stream(self._stream):
            arriving = [(cache, _sent(slots), _sent(rows)) for cache, slots, rows in arriving]
            request.tensors = [_sent(in_cache), _sent(offsets.clone()), per_sample_weights]
            self._arriving.append(
                (weakref.ref(request), self._event(), arriving, request.tensors[:2])
            )
        self._start_leaving(leaving)
        self._open.add(request)
        return request

    def forward(self, indices: Tensor | Prefetched, *rest: Any, **named: Any) -> Tensor:
        return outside_graphs(self._look_up)(indices, *rest, **named)

    def _look_up(self, indices: Tensor | Prefetched, *rest: Any, **named: Any) -> Tensor:
        if any(trains := self._trains()):
            refuse_replicas()
        request = (
            indices if isinstance(indices, Prefetched) else self.prefetch(indices, *rest, **named)
        )
        # A checkpoint repeats its call during the backward pass.
        if (request.is_used and not is_in_backward()) or request not in self._open:
            raise RuntimeError("a prefetched request serves once, in the module that made it")
        self._finish_arriving(lambda other: other is request)
        request.is_used, (slots, offsets, scales) = True, request.tensors
        scales = scales if scales is None else scales.to(slots.device)
        close = partial(self._open.discard, request)
        stepping = Stepping(trains, is_wrapped=True, after_step=close)
        result = look_up(self._inner, stepping, slots, offsets, scales, self.updates)
        if result.grad_fn is None or not any(trains):
            close()
        else:
            result.grad_fn.register_prehook(lambda grads: self._require_open(request))
        return result

    def flush(self) -> TrainableEmbeddingBags:
        """Writes every cached row back, and returns the host's module."""
        self._follow_host()
        self._finish_arriving(lambda request: True)
        self._finish_leaving()
        for table, rows in enumerate(self._row_of):
            self._start_leaving(self._copies_of(table, (rows >= 0).nonzero()[:, 0]))
            self._finish_leaving()
        self._host_steps = int(self._host.steps.copy_(self._inner.steps))
        return self._host

    def _require_open(self, request: Prefetched) -> None:
        if request not in self._open:
            raise RuntimeError("this request's rows may have left the cache: look them up again")

    def _follow_host(self) -> None:
        """The host's module may have been trained by itself since the last flush."""
        if int(self._host.steps) == self._host_steps:
            return
        if int(self._inner.steps) != self._host_steps:
            raise RuntimeError(
                "the cached tables and the host's module have both stepped since the last flush(), "
                "so one's rows would be lost: train them through the cache alone"
            )
        self._finish_arriving(lambda request: True)
        self._leaving.clear()  # no step has changed them
        self._loaded()

    def _room_for(self, table: int, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The rows that are missing, and a slot for each. It changes nothing."""
        slots, ages = self._slot_of[table][rows], self._last_use[table].clone()
        for held in (slots[slots >= 0].long(), *(other.slots[table] for other in self._open)):
            ages[held] = _NEVER
        missing, free = rows[slots < 0], int((ages != _NEVER).sum())
        if len(missing) > free:
            raise RuntimeError(
                f"table {table} needs {len(ages) - free + len(missing)} rows at once for the "
                f"requests under way, and cache_rows gives it {len(ages)}"
            )
        return missing, ages.topk(len(missing), largest=False, sorted=False).indices

    def _take_out(self, table: int, slots: Tensor) -> list[_Copy]:
        slots = slots[self._row_of[table][slots] >= 0]
        self._slot_of[table][self._row_of[table][slots]] = -1
        return self._copies_of(table, slots)

    def _copies_of(self, table: int, slots: Tensor) -> list[_Copy]:
        pairs = self._array_pairs(table)
        rows, places = self._row_of[table][slots], _sent(slots)
        return [(host, rows, cache.index_select(0, places)) for host, cache in pairs if len(rows)]

    def _start_leaving(self, copies: list[_Copy]) -> None:
        accelerator = get_accelerator()
        self._stream.wait_stream(accelerator.current_stream())
        with accelerator.stream(self._stream):
            _used_here(*(values for *_, values in copies))
            copies = [(host, rows, x.to("cpu", non_blocking=True)) for host, rows, x in copies]
            self._leaving.append((self._event(), copies))

    def _finish_leaving(self) -> None:
        for event, copies in self._leaving:
            event.synchronize()
            for host, rows, values in copies:
                host.index_copy_(0, rows, values)
        self._leaving.clear()

    def _finish_arriving(self, is_due: Any) -> None:
        """In order, up to the last request that is due: it may count on an earlier one's rows."""
        due = [n + 1 for n, (request, *_) in enumerate(self._arriving) if is_due(request())]
        for _ in range(max(due, default=0)):
            _, event, copies, tensors = self._arriving.popleft()
            get_accelerator().current_stream().wait_event(event)
            _used_here(*tensors, *(tensor for copy in copies for tensor in copy[1:]))
            for cache, slots, values in copies:
                cache.index_copy_(0, slots, values)

    def _event(self) -> Any:
        (event := get_accelerator().Event()).record(self._stream)
        return event

    def _array_pairs(self, table: int) -> list[tuple[Tensor, Tensor]]:
        """The table's rows and moments: each on the host, and in the cache."""
        host, cache = (module._arrays(table).values() for module in (self._host, self._inner))
        return list(zip(host, cache, strict=True))

    def _entries(self) -> dict[str, Tensor]:
        return self.flush().state_dict()

    def _targets(self) -> dict[str, Tensor]:
        """Not flushed: a checkpoint may have been read straight into the host's tensors."""
        self._finish_arriving(lambda request: True)
        self._finish_leaving()
        return self._host.state_dict()

    def _loaded(self) -> None:
        for table, rows in enumerate(self._row_of):
            slots = (rows >= 0).nonzero()[:, 0]
            for host, cache in self._array_pairs(table):
                cache.index_copy_(0, _sent(slots), _sent(host[rows[slots]]))
        self._inner.steps.copy_(self._host.steps)
        self._host_steps = int(self._host.steps)


def _sent(tensor: Tensor) -> Tensor:
    accelerator = get_accelerator()
    tensor = accelerator.pin_memory(tensor) if accelerator.supports("pinned_memory") else tensor
    return tensor.to(accelerator.current_device_name(), non_blocking=True)


def _used_here(*tensors: Tensor) -> None:
    if (accelerator := get_accelerator()).supports("concurrent_streams"):
        for tensor in tensors:
            tensor.record_stream(accelerator.current_stream())
