"""One batch's decoding steps as graphs, with the cache that they read."""

import abc
import enum
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

from torch import Tensor, nn

from opdeck.graphs.position.tracer import PositionTracer

from .step_graphs import StepGraphs


class PaddingCost(enum.Enum):
    """What room for more tokens costs."""

    NONE = enum.auto()  # all its state has one size
    MEMORY = enum.auto()
    TIME = enum.auto()  # a step computes on the unused slots too


class DecodeRequest(Protocol):
    """A step that a graph could take. A subclass of `Decoder` knows what else it holds."""

    key: Hashable  # equal for the requests that one decoder serves
    tokens: Tensor  # [batch, count]
    length: int  # of its cache, before the step
    padding_cost: PaddingCost

    def new_decoder(self, capacity: int) -> "Decoder": ...

    def peek(self, model: nn.Module) -> Tensor:
        """The logits of the model's own step, which leaves the cache as it is."""

    def lend_cache(self, recall: Callable[[], None]) -> Callable[[], None] | None:
        """If others hold the cache, `recall` runs before they use it. The result ends that."""


_Request = TypeVar("_Request", bound=DecodeRequest)


class Decoder(StepGraphs, Generic[_Request]):
    """It has a cache with room for `capacity` tokens, and serves one request after another."""

    def __init__(self, request: _Request, capacity: int) -> None:
        super().__init__(request.tokens.device)
        self.key, self.capacity, self.length = request.key, capacity, 0

    def step_eagerly(self, model: nn.Module, count: int, tracer: PositionTracer) -> Tensor:
        self._make_room(count)
        return super().step_eagerly(model, count, tracer)

    def step(self, count: int) -> Tensor | None:
        """`replay`, after which `length` counts the step's tokens."""
        self._make_room(count)
        if (logits := self.replay(count)) is not None:
            self.length += count
        return logits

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
    def drop_last(self, count: int) -> None:
        """Drops its last tokens."""

    @abc.abstractmethod
    def checkpoint(self) -> Callable[[], None]:
        """The result takes the next step back, as far as `give_back` can tell."""

    @abc.abstractmethod
    def _make_room(self, count: int) -> None:
        """The host's part of each step."""
