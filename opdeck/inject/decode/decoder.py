"""One decoding step as a graph, with the tensors that it reads."""

import abc
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Generic, Protocol, TypeVar, cast

import torch
from torch import Tensor, nn

from opdeck.graphs.capture import as_captured, capture, lasting_tensors


class Request(Protocol):
    """A step that a graph could take. A subclass of `Decoder` knows what else it holds."""

    key: Hashable  # equal for the requests that one graph serves
    tokens: Tensor  # [batch, 1]
    length: int  # of its cache, before the step

    def new_decoder(self, capacity: int) -> "Decoder": ...

    def peek(self, model: nn.Module) -> Tensor:
        """The logits of the model's own step, which leaves the cache as it is."""

    def lend_cache(self, recall: Callable[[], None]) -> Callable[[], None] | None:
        """If others hold the cache, `recall` runs before they use it. The result ends that."""


_Request = TypeVar("_Request", bound=Request)


class Decoder(abc.ABC, Generic[_Request]):
    """It has a cache with room for `capacity` tokens, and serves one request after another."""

    def __init__(self, request: _Request, capacity: int) -> None:
        self.key, self.capacity, self.length = request.key, capacity, 0
        with lasting_tensors():
            self._tokens = request.tokens.new_ones(len(request.tokens), 1, dtype=torch.long)

    def load(self, request: _Request) -> None:
        """Takes the tokens out of the request's cache."""
        self.length = request.length
        with lasting_tensors():
            self._load(request)
            self._rewind(request)

    def step_eagerly(self, model: nn.Module, request: _Request) -> Tensor:
        """The request's logits from the code that `capture` records. The step is then undone."""
        logits = as_captured(partial(self._forward, model), self._tokens.device)
        with lasting_tensors():
            self._rewind(request)
        return logits

    def capture(self, model: nn.Module, request: _Request) -> Tensor:
        """The request's logits from the new graph. `length` does not count that step yet."""
        # The model owns this, and a lazy device keeps the function.
        weak_model = cast(nn.Module, weakref.proxy(model))
        step = partial(type(self)._forward, weakref.proxy(self), weak_model)
        self._replay, self._logits = capture(step, self._tokens.device)
        self._rewind(request)  # a device's rehearsal has taken the step
        self._replay()
        return self._logits

    def step(self, tokens: Tensor) -> Tensor:
        """The next logits, which the step after this one overwrites."""
        self._tokens.copy_(tokens)
        self._replay()
        self.length += 1
        return self._logits

    @property
    @abc.abstractmethod
    def nbytes(self) -> int:
        """Those of its caches."""

    @abc.abstractmethod
    def give_back(self, request: _Request) -> None:
        """Puts the `length` tokens that it has into the request's cache."""

    @abc.abstractmethod
    def _load(self, request: _Request) -> None:
        """Fills the caches and masks."""

    @abc.abstractmethod
    def _rewind(self, request: _Request) -> None:
        """Sets the tensors that a step reads and advances, `_tokens` among them."""

    @abc.abstractmethod
    def _forward(self, model: nn.Module) -> Tensor:
        """The logits for `_tokens`, from tensors that keep their shapes and places."""
