"""Steps as graphs, on tensors that keep their shapes and places."""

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
    """Each number of tokens in a step has its own graphs: one, or one for each way that the model's
    Python has gone with the position.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: dict[int, list[_Graph]] = {}

    def has_graph(self, count: int) -> bool:
        return count in self._graphs

    def step_eagerly(self, model: nn.Module, count: int, tracer: PositionTracer) -> Tensor:
        """The logits from the code that `capture` records. The step is then undone."""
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
        """The logits from a new graph."""
        # The model owns this, and a lazy device keeps the function.
        weak_model, graphs = cast(nn.Module, weakref.proxy(model)), weakref.proxy(self)
        needs_tracer = tracer.has_answered

        def step() -> Tensor:
            if needs_tracer:
                return graphs._traced(graphs.new_tracer(count), weak_model, count)
            return graphs._forward(weak_model, count)

        with together(), persistent_tensors():
            undo = self._snapshot(count)
            graph = _Graph(*capture(step, self.device), tracer.conditions)
            undo()  # a device's rehearsal has taken the step
        self._graphs[count] = [graph, *self._graphs.get(count, [])[: _MOST_GRAPHS - 1]]
        graph.replay()
        return graph.logits

    def is_never_reused(self, count: int) -> bool:
        """Whether its last graphs each served only the step that they were captured from."""
        return [graph.was_reused for graph in self._graphs.get(count, [])[:2]] == [False, False]

    def replay(self, count: int, on_all_ranks: Callable[[bool], bool] = bool) -> Tensor | None:
        """The logits for what it was fed, until the next step. None if no graph is for that."""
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
        """One that knows which of its tensors have unused slots."""

    @abc.abstractmethod
    def _snapshot(self, count: int) -> Callable[[], None]:
        """The result lets the next step be taken again."""

    @abc.abstractmethod
    def _forward(self, model: nn.Module, count: int) -> Tensor:
        """The logits of a step."""
