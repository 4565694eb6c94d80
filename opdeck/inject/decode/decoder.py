"""Decoding steps as graphs, with the tensors that they read."""

import abc
import enum
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar, cast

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


class RoomCost(enum.Enum):
    """What room for more tokens costs."""

    NONE = enum.auto()  # all its state has one size
    MEMORY = enum.auto()
    TIME = enum.auto()  # a step computes on the empty places too


class Request(Protocol):
    """A step that a graph could take. A subclass of `Decoder` knows what else it holds."""

    key: Hashable  # equal for the requests that one decoder serves
    tokens: Tensor  # [batch, count]
    length: int  # of its cache, before the step
    room: RoomCost

    def new_decoder(self, capacity: int) -> "Decoder": ...

    def peek(self, model: nn.Module) -> Tensor:
        """The logits of the model's own step, which leaves the cache as it is."""

    def lend_cache(self, recall: Callable[[], None]) -> Callable[[], None] | None:
        """If others hold the cache, `recall` runs before they use it. The result ends that."""


_Request = TypeVar("_Request", bound=Request)


@dataclass
class _Graph:
    replay: Callable[[], None]
    logits: Tensor  # [batch, count, vocabulary]
    conditions: list[Condition]
    was_reused: bool = False


class Decoder(abc.ABC, Generic[_Request]):
    """It has a cache with room for `capacity` tokens, and serves one request after another.

    Each number of tokens in a step has its own graphs on that cache: one, or one for each way that
    the model's Python has gone with the position.
    """

    def __init__(self, request: _Request, capacity: int) -> None:
        self.key, self.capacity, self.length = request.key, capacity, 0
        self._device = request.tokens.device
        self._graphs: dict[int, list[_Graph]] = {}

    def has_graph(self, count: int) -> bool:
        return count in self._graphs

    def step_eagerly(self, model: nn.Module, count: int, watch: Watch) -> Tensor:
        """The logits from the code that `capture` records. The step is then undone."""
        self._make_room(count)
        try:
            with capture_errors(), lasting_tensors():
                undo = self._snapshot(count)
                logits = as_captured(partial(self._watched, watch, model, count), self._device)
                undo()
        except CaptureError:
            if watch.objection is None:  # which is likely the cause, and says more
                raise
        if watch.objection is not None:
            raise CaptureError(watch.objection)
        return logits

    def capture(self, model: nn.Module, count: int, watch: Watch) -> Tensor:
        """The logits from a new graph. `length` does not count that step yet."""
        # The model owns this, and a lazy device keeps the function.
        weak_model, decoder = cast(nn.Module, weakref.proxy(model)), weakref.proxy(self)
        needs_watch = watch.has_answered

        def step() -> Tensor:
            if needs_watch:
                return decoder._watched(decoder.new_watch(count), weak_model, count)
            return decoder._forward(weak_model, count)

        with lasting_tensors():
            undo = self._snapshot(count)
            graph = _Graph(*capture(step, self._device), watch.conditions)
            undo()  # a device's rehearsal has taken the step
        graphs = self._graphs.setdefault(count, [])
        graphs[:] = [graph, *graphs[: _MOST_GRAPHS - 1]]
        graph.replay()
        return graph.logits

    def captures_in_vain(self, count: int) -> bool:
        """Whether its last graphs each served only the step that they were captured from."""
        return [graph.was_reused for graph in self._graphs.get(count, [])[:2]] == [False, False]

    def step(self, count: int) -> Tensor | None:
        """The logits for what it was fed, until the next step. None if no graph is for that."""
        self._make_room(count)
        for graph in self._graphs.get(count, ()):
            if all(map(Condition.holds, graph.conditions)):
                graph.replay()
                graph.was_reused = True
                self.length += count
                return graph.logits
        return None

    def _watched(self, watch: Watch, model: nn.Module, count: int) -> Tensor:
        with watch.watching():
            return self._forward(model, count)

    @property
    @abc.abstractmethod
    def nbytes(self) -> int:
        """Those of its caches."""

    @abc.abstractmethod
    def feed(self, request: _Request) -> None:
        """Sets `length`, and takes all of the request but its cache."""

    @abc.abstractmethod
    def feed_token(self, tokens: Tensor) -> None:
        """For a step of one token, whose other arguments follow from the last step's."""

    @abc.abstractmethod
    def load(self, request: _Request) -> None:
        """Takes the tokens out of the request's cache."""

    @abc.abstractmethod
    def give_back(self, request: _Request) -> None:
        """Puts the `length` tokens that it has into the request's cache."""

    @abc.abstractmethod
    def reorder(self, rows: Tensor, start: int) -> None:
        """Row `i` of the cache becomes row `rows[i]`. Their first `start` tokens are equal."""

    @abc.abstractmethod
    def cut_back(self, count: int) -> None:
        """Drops its last tokens."""

    @abc.abstractmethod
    def checkpoint(self) -> Callable[[], None]:
        """The result takes the next step back, as far as `give_back` can tell."""

    @abc.abstractmethod
    def new_watch(self, count: int) -> Watch:
        """One that knows which of its tensors have empty places."""

    @abc.abstractmethod
    def _make_room(self, count: int) -> None:
        """The host's part of each step."""

    @abc.abstractmethod
    def _snapshot(self, count: int) -> Callable[[], None]:
        """The result lets the next step be taken again."""

    @abc.abstractmethod
    def _forward(self, model: nn.Module, count: int) -> Tensor:
        """The logits of a step, from tensors that keep their shapes and places."""
