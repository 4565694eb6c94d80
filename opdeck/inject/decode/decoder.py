"""Decoding steps as graphs, with the tensors that they read."""

import abc
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Generic, NamedTuple, Protocol, TypeVar, cast

from torch import Tensor, nn

from opdeck.graphs.capture import as_captured, capture, lasting_tensors


class Request(Protocol):
    """A step that a graph could take. A subclass of `Decoder` knows what else it holds."""

    key: Hashable  # equal for the requests that one decoder serves
    tokens: Tensor  # [batch, count]
    length: int  # of its cache, before the step

    def new_decoder(self, capacity: int) -> "Decoder": ...

    def peek(self, model: nn.Module) -> Tensor:
        """The logits of the model's own step, which leaves the cache as it is."""

    def lend_cache(self, recall: Callable[[], None]) -> Callable[[], None] | None:
        """If others hold the cache, `recall` runs before they use it. The result ends that."""


_Request = TypeVar("_Request", bound=Request)


class _Graph(NamedTuple):
    replay: Callable[[], None]
    logits: Tensor  # [batch, count, vocabulary]


class Decoder(abc.ABC, Generic[_Request]):
    """It has a cache with room for `capacity` tokens, and serves one request after another.

    Each number of tokens in a step has a graph of its own on that cache.
    """

    def __init__(self, request: _Request, capacity: int) -> None:
        self.key, self.capacity, self.length = request.key, capacity, 0
        self._device = request.tokens.device
        self._graphs: dict[int, _Graph] = {}

    def can_take(self, count: int) -> bool:
        """Whether it has a graph for the step that it was fed."""
        return count in self._graphs

    def step_eagerly(self, model: nn.Module, count: int) -> Tensor:
        """The logits from the code that `capture` records. The step is then undone."""
        self._make_room(count)
        with lasting_tensors():
            undo = self._snapshot(count)
            logits = as_captured(partial(self._forward, model, count), self._device)
            undo()
        return logits

    def capture(self, model: nn.Module, count: int) -> Tensor:
        """The logits from a new graph. `length` does not count that step yet."""
        # The model owns this, and a lazy device keeps the function.
        weak_model = cast(nn.Module, weakref.proxy(model))
        step = partial(type(self)._forward, weakref.proxy(self), weak_model, count)
        with lasting_tensors():
            undo = self._snapshot(count)
            graph = self._graphs[count] = _Graph(*capture(step, self._device))
            undo()  # a device's rehearsal has taken the step
        graph.replay()
        return graph.logits

    def step(self, count: int) -> Tensor | None:
        """The logits for what it was fed, until the next step. None if it has no such graph."""
        if (graph := self._graphs.get(count)) is None:
            return None
        self._make_room(count)
        graph.replay()
        self.length += count
        return graph.logits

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
    def _make_room(self, count: int) -> None:
        """The host's part of each step."""

    @abc.abstractmethod
    def _snapshot(self, count: int) -> Callable[[], None]:
        """The result lets the next step be taken again."""

    @abc.abstractmethod
    def _forward(self, model: nn.Module, count: int) -> Tensor:
        """The logits of a step, from tensors that keep their shapes and places."""
