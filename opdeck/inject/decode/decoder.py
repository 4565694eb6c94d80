"""One batch's decoding steps as graphs, with the preallocated KV cache that they read."""

import abc
import enum
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

from torch import Tensor, nn

from opdeck.graphs.position.tracer import PositionTracer

from .step_graphs import StepGraphs


class PaddingCost(enum.Enum):
    """What it costs to give a cache room for more tokens."""

    NONE = enum.auto()  # all its state has one size
    MEMORY = enum.auto()
    TIME = enum.auto()  # a step computes on the unused slots too, as latent attention does


class DecodeRequest(Protocol):
    """The arguments of a step that a graph could take. Only its `Decoder` knows them all."""

    key: Hashable  # equal for the requests that one decoder serves
    tokens: Tensor  # [batch, count]
    length: int  # of its cache, before the step
    padding_cost: PaddingCost

    def new_decoder(self, capacity: int) -> "Decoder": ...

    def peek(self, model: nn.Module) -> Tensor:
        """The logits of the model's own step, without changing the cache."""

    def lend_cache(self, recall: Callable[[], None]) -> Callable[[], None] | None:
        """If the caller holds the cache too, has `recall` run before any use of it.

        Returns the function that undoes this.
        """


_Request = TypeVar("_Request", bound=DecodeRequest)


class Decoder(StepGraphs, Generic[_Request]):
    """Graphs with a KV cache for `capacity` tokens. It serves one request after another."""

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
        """The size of its caches."""

    @abc.abstractmethod
    def feed(self, request: _Request) -> None:
        """Copies the request's inputs, without its cache, into the graphs'. Sets `length`."""

    @abc.abstractmethod
    def feed_token(self, tokens: Tensor) -> None:
        """`feed` for a step of one token, whose other inputs follow from the last step's."""

    @abc.abstractmethod
    def load(self, request: _Request) -> None:
        """Moves the tokens from the request's cache into its own."""

    @abc.abstractmethod
    def give_back(self, request: _Request) -> None:
        """Copies its `length` tokens back into the request's cache."""

    @abc.abstractmethod
    def reorder(self, rows: Tensor, start: int) -> None:
        """Row `i` of the cache becomes row `rows[i]`. Their first `start` tokens are equal."""

    @abc.abstractmethod
    def drop_last(self, count: int) -> None:
        """Drops the last `count` tokens from the cache."""

    @abc.abstractmethod
    def checkpoint(self) -> Callable[[], None]:
        """Returns a function that undoes the next step, as far as `give_back` can tell."""

    @abc.abstractmethod
    def _make_room(self, count: int) -> None:
        """Readies the cache for `count` more tokens before each step, outside the graph."""
