"""Steps as graphs, on tensors that keep their shapes and places."""

import abc
import weakref
from collections.abc import Callable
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
    lasting_tensors,
)
from opdeck.graphs.position.conditions import Condition
from opdeck.graphs.position.watch import Watch

_MOST_GRAPHS = 4  # for one number of tokens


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

    def step_eagerly(self, model: nn.Module, count: int, watch: Watch) -> Tensor:
        """The logits from the code that `capture` records. The step is then undone."""
        try:
            with capture_errors(), lasting_tensors():
                undo = self._snapshot(count)
                logits = as_captured(partial(self._watched, watch, model, count), self.device)
                undo()
        except CaptureError:
            if watch.objection is None:  # which is likely the cause, and says more
                raise
        if watch.objection is not None:
            raise CaptureError(watch.objection)
        return logits

    def capture(self, model: nn.Module, count: int, watch: Watch) -> Tensor:
        """The logits from a new graph."""
        # The model owns this, and a lazy device keeps the function.
        weak_model, graphs = cast(nn.Module, weakref.proxy(model)), weakref.proxy(self)
        needs_watch = watch.has_answered

        def step() -> Tensor:
            if needs_watch:
                return graphs._watched(graphs.new_watch(count), weak_model, count)
            return graphs._forward(weak_model, count)

        with lasting_tensors():
            undo = self._snapshot(count)
            graph = _Graph(*capture(step, self.device), watch.conditions)
            undo()  # a device's rehearsal has taken the step
        self._graphs[count] = [graph, *self._graphs.get(count, [])[: _MOST_GRAPHS - 1]]
        graph.replay()
        return graph.logits

    def captures_in_vain(self, count: int) -> bool:
        """Whether its last graphs each served only the step that they were captured from."""
        return [graph.was_reused for graph in self._graphs.get(count, [])[:2]] == [False, False]

    def replay(self, count: int) -> Tensor | None:
        """The logits for what it was fed, until the next step. None if no graph is for that."""
        for graph in self._graphs.get(count, ()):
            if all(map(Condition.holds, graph.conditions)):
                graph.replay()
                graph.was_reused = True
                return graph.logits
        return None

    def _watched(self, watch: Watch, model: nn.Module, count: int) -> Tensor:
        with watch.watching():
            return self._forward(model, count)

    @abc.abstractmethod
    def new_watch(self, count: int) -> Watch:
        """One that knows which of its tensors have empty places."""

    @abc.abstractmethod
    def _snapshot(self, count: int) -> Callable[[], None]:
        """The result lets the next step be taken again."""

    @abc.abstractmethod
    def _forward(self, model: nn.Module, count: int) -> Tensor:
        """The logits of a step."""
