"""A decoding step of many sequences, one token each, with a graph for each batch size."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from opdeck.graphs.capture import CaptureError, capture_errors, persistent_tensors, snapshot_of
from opdeck.graphs.guards.check import Recording
from opdeck.graphs.guards.trace import Trace
from opdeck.graphs.modes import may_replay
from opdeck.graphs.position.padded_dims import PaddedDims
from opdeck.graphs.position.tracer import PositionTracer
from opdeck.inject.decode.capturing import (
    MODE_IS_ACTIVE,
    MODEL_CHANGED,
    OTHER_RANK_HAS_NO_GRAPH,
    capture_step,
    examine_step,
)
from opdeck.inject.decode.step_graphs import StepGraphs

from .paged_kv import Inputs
from .sequences import Sequence
from .served import Served

_KEY = "a batch on pages"
# A batch size gets a graph after this many eager steps, or this many on a larger size's graph.
_FEWEST_EAGER_STEPS, _FEWEST_PADDED_STEPS = 8, 256
_PADDING_POSITIONS = 8  # a trial has shown that so few disturb no other row

Forward = Callable[[nn.Module, Inputs, int], Tensor]  # the last is the number of rows


def batch_sizes(most: int) -> list[int]:
    """The sizes that get graphs: 1, 2, 3, 4, 6, 8, 12 and so on. Other batches are padded."""
    sizes = {factor << shift for factor in (1, 3) for shift in range(most.bit_length())}
    return sorted({size for size in sizes if size < most} | {most})


@dataclass
class _PaddingStep:
    key: Hashable
    tokens: Tensor
    peek: Callable[[nn.Module], Tensor]


class BatchDecoder(StepGraphs):
    """Its graphs take up to `most_rows` sequences, each in up to `width` pages.

    Padding row `i` writes to slot `i` of pages that are reserved for padding. A graph is captured
    on padding alone, so a capture needs no request, and cannot corrupt one.
    """

    def __init__(
        self,
        served: Served,
        forward: Forward,
        state: Callable[[int], list[Tensor]],  # a hybrid model's state for so many rows
        most_rows: int,
        width: int,
        page_tokens: int,
    ) -> None:
        super().__init__(served.device)
        self.sizes = batch_sizes(most_rows)
        self.refusal: str | None = None  # why the latest capture failed
        self._run, self._state, self._page_tokens = forward, state, page_tokens
        self._vocabulary = served.vocabulary
        self._refused: set[int] = set()
        self._times_seen: Counter[int] = Counter()
        with persistent_tensors():
            self._numbers = torch.zeros(3, most_rows, 1, dtype=torch.long, device=self.device)
            self._table = self._numbers.new_zeros(most_rows, width)

    def step(self, served: Served, adapter: str | None, sequences: list[Sequence]) -> Tensor:
        """The `[sequences, vocabulary]` logits, which the next step overwrites."""
        count = len(sequences)
        if (rows := self._graph_for(served, adapter, count)) is not None:
            self._feed(sequences, rows)
            if (logits := self.replay(rows, served.ranks.all)) is not None:
                return logits[:count]
        with served.running(adapter):
            self._feed(sequences, count)
            return self._forward(served.model, count)

    def size_for(self, count: int) -> int:
        return next((size for size in self.sizes if size >= count), self.sizes[-1])

    def _graph_for(self, served: Served, adapter: str | None, count: int) -> int | None:
        size = self.size_for(count)
        if self.has_graph(size):
            return size
        larger = next((n for n in self.sizes if size < n <= 2 * size and self.has_graph(n)), None)
        self._times_seen[size] += 1
        if self._times_seen[size] > (_FEWEST_PADDED_STEPS if larger else _FEWEST_EAGER_STEPS):
            self.add_graph(served, adapter, size)
        return size if self.has_graph(size) else larger

    def add_graph(self, served: Served, adapter: str | None, rows: int) -> None:
        """Captures a graph on all ranks or on none. A size that has failed is not tried again."""
        if self.has_graph(rows) or rows in self._refused:
            return
        with served.running(adapter):
            self._feed([], rows)
            with persistent_tensors():
                undo = self._snapshot(rows)
            try:
                for attempt in (self._examine, self._capture):
                    with served.ranks.together(has_collectives=False):
                        attempt(served, rows)
            except CaptureError as error:
                self.refusal = str(error)
                self._refused.add(rows)
                self._graphs.pop(rows, None)
            undo()

    def _examine(self, served: Served, rows: int) -> None:
        """Raises `CaptureError` unless the step has been traced and verified on every rank."""
        model, cache, ranks = served.model, served.graph_cache(), served.ranks
        with ranks.together(has_collectives=False):
            if not may_replay():
                raise CaptureError(MODE_IS_ACTIVE)
            if reason := cache.obstacle(model, _KEY):
                raise CaptureError(reason)
        if ranks.all(cache.is_verified(_KEY)):
            return

        def take_step(recording: Recording) -> Tensor:
            with recording():
                return self._forward(model, rows)

        for _ in range(2):  # one step is traced, and the next is verified
            with capture_errors(), ranks.together():
                trace, cache = Trace(allows_user_code=True), served.graph_cache()
                _, reason = examine_step(model, _KEY, take_step, trace, cache, served.graph_cache)
            if not ranks.all(reason is None):
                raise CaptureError(reason or OTHER_RANK_HAS_NO_GRAPH)

    def _capture(self, served: Served, rows: int) -> None:
        def peek(model: nn.Module) -> Tensor:
            undo = self._snapshot(rows)
            logits = self._forward(model, rows)
            undo()
            return logits

        step = _PaddingStep(_KEY, self._numbers[0, :rows], peek)
        cache, is_sharded = served.graph_cache(), served.group is not None
        if not served.ranks.all(cache.is_verified(_KEY)):
            raise CaptureError(MODEL_CHANGED)
        capture_step(
            served.model, step, rows, lambda: self, cache, is_sharded, served.ranks.together
        )

    def _feed(self, sequences: list[Sequence], rows: int) -> None:
        size = self._page_tokens
        numbers, tables = [], []
        for sequence in sequences:
            index, pages = sequence.computed, sequence.page_indices
            numbers.append((sequence.tokens[index], index, pages[-1] * size + index % size))
            tables.append(pages)
        for row in range(len(sequences), rows):
            numbers.append((row % self._vocabulary, row % size % _PADDING_POSITIONS, row))
            tables.append([row // size])
        width = max(map(len, tables))
        table = [pages + [0] * (width - len(pages)) for pages in tables]
        self._numbers[:, :rows, 0].copy_(torch.tensor(numbers, device="cpu").T)
        self._table[:rows, :width].copy_(torch.tensor(table, device="cpu"))

    def new_tracer(self, count: int) -> PositionTracer:
        """On pages, the model's code sees no tensor with unused slots, and no cache length."""
        return PositionTracer(PaddedDims([], self._table), (), lambda: 0)

    def _snapshot(self, count: int) -> Callable[[], None]:
        return snapshot_of(self._state(count))

    def _forward(self, model: nn.Module, count: int) -> Tensor:
        tokens, indices, slots = self._numbers[:, :count]
        return self._run(model, Inputs(tokens, indices, indices, slots, self._table[:count]), count)
