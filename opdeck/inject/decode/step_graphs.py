"""Captures and replays decoding steps, on input tensors that keep their shapes and memory."""

import abc
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from opdeck.graphs.capture import (
    CaptureError,
    as_captured,
    capture,
    capture_errors,
    persistent_tensors,
)
from opdeck.graphs.position.conditions import Condition
from opdeck.graphs.position.tracer import PositionTracer

_MOST_GRAPHS = 4  # for one number of tokens

Together = Callable[[], AbstractContextManager[None]]  # if one rank raises in it, all do


@dataclass
class _Graph:
    replay: Callable[[], None]
    logits: Tensor  # [batch, tokens, vocabulary]
    conditions: list[Condition]
    was_reused: bool = False


class StepGraphs(abc.ABC):
    """The graphs for steps of each size, with the input tensors that a subclass owns.

    `count` is a step's size: its tokens in `generate`, or its rows in a continuous batch. One size
    has several graphs if the model's Python branches on the position.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: dict[int, list[_Graph]] = {}

    def has_graph(self, count: int) -> bool:
        return count in self._graphs

    def step_eagerly(self, model: nn.Module, count: int, tracer: PositionTracer) -> Tensor:
        """Runs the code that `capture` will record under the tracer, and then undoes the step."""
        try:
            with capture_errors(), persistent_tensors():
                undo = self._snapshot(count)
                logits = as_captured(partial(self._traced, tracer, model, count), self.device)
                undo()
        except CaptureError:
            if tracer.obstacle is None:  # which is likely the cause, and says more
                raise
        if tracer.obstacle is not None:
            raise CaptureError(tracer.obstacle)
        return logits

    def capture(
        self, model: nn.Module, count: int, tracer: PositionTracer, together: Together
    ) -> Tensor:
        """Captures the step that `step_eagerly` has traced, and returns a replay's logits."""
        # Weak references avoid a cycle: the model owns these graphs, and a lazy device keeps
        # `step`.
        weak_model, graphs = cast(nn.Module, weakref.proxy(model)), weakref.proxy(self)
        needs_tracer = tracer.has_answered

        def step() -> Tensor:
            if needs_tracer:
                return graphs._traced(graphs.new_tracer(count), weak_model, count)
            return graphs._forward(weak_model, count)

        with together(), persistent_tensors():
            undo = self._snapshot(count)
            graph = _Graph(*capture(step, self.device), tracer.conditions)
            undo()  # a device's warm-up run has taken the step
        self._graphs[count] = [graph, *self._graphs.get(count, [])[: _MOST_GRAPHS - 1]]
        graph.replay()
        return graph.logits

    def is_never_reused(self, count: int) -> bool:
        """Whether the last two graphs each served only the step that they were captured from."""
        return [graph.was_reused for graph in self._graphs.get(count, [])[:2]] == [False, False]

    def replay(self, count: int, on_all_ranks: Callable[[bool], bool] = bool) -> Tensor | None:
        """The logits for the inputs that were fed, or None if no graph's conditions hold.

        The next step overwrites them.
        """
        for graph in self._graphs.get(count, ()):
            if on_all_ranks(all(map(Condition.holds, graph.conditions))):
                graph.replay()
                graph.was_reused = True
                return graph.logits
        return None

    def _traced(self, tracer: PositionTracer, model: nn.Module, count: int) -> Tensor:
        with tracer.tracing():
            return self._forward(model, count)

    @abc.abstractmethod
    def new_tracer(self, count: int) -> PositionTracer:
        """A tracer that knows which of the input tensors have unused slots."""

    @abc.abstractmethod
    def _snapshot(self, count: int) -> Callable[[], None]:
        """Returns a function that restores the state, so that the next step can be taken again."""

    @abc.abstractmethod
    def _forward(self, model: nn.Module, count: int) -> Tensor:
        """The logits of a step."""
