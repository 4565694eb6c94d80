"""The size of a padded dimension, which a model's code takes for the number of its tokens."""

import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor

from .padded_dims import PaddedDim

_SHIFTS = (operator.add, operator.sub)


class Observer(Protocol):
    """What a size needs of the `PositionTracer` that made it."""

    def is_trusted(self, frame: FrameType) -> bool: ...

    def is_user_code(self, frame: FrameType) -> bool: ...

    def require(self, find: Callable[[], Any]) -> Any:
        """Returns `find()`, and makes that result a condition of the graph."""


class TracedSize(torch.SymInt):
    """A number that depends on the position. Trusted code gets the padded tensor's real size.

    Any other code gets the size that the model's own step would have, and each result that it
    derives becomes a condition. This is a `SymInt`, since `range` and `math` read an `int` subclass
    without calling any method, and torch's functions accept no other class.
    """

    def __init__(
        self, observer: Observer, find: Callable[[], int], padded: PaddedDim | None = None
    ) -> None:
        self._observer, self._find = observer, find
        self.padded = padded  # None after any arithmetic
        # Makes the same value as a tensor. It is set for a cache's length, plus or minus a number.
        self.as_tensor: Callable[[], Tensor] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(size, int)` holds, as in the model's own step."""
        return int

    def real(self) -> int:
        return self.own() if self.padded is None else self.padded.size

    def own(self) -> int:
        return self._observer.require(self._find)

    def __repr__(self) -> str:
        return self._text("")

    __str__ = __repr__

    def __format__(self, form: str) -> str:
        return self._text(form)

    def _text(self, form: str) -> str:
        """The libraries write sizes only into the messages of checks, even those that pass."""
        is_user_code = self._observer.is_user_code(sys._getframe(2))
        return format(self.own() if is_user_code else self._find(), form)

    def _convert(self, function: Callable[[int], Any]) -> Any:
        if self._observer.is_trusted(sys._getframe(2)):
            return function(self.real())
        find = self._find
        return self._observer.require(lambda: function(find()))

    def _combine(self, function: Callable[[Any, Any], Any], other: Any) -> Any:
        is_size = isinstance(other, TracedSize)
        if self._observer.is_trusted(sys._getframe(2)):
            return function(self.real(), other.real() if is_size else other)
        as_tensor = self.as_tensor if function in _SHIFTS else None
        if as_tensor is not None and is_long_tensor(other):
            return function(as_tensor(), other)
        if not (is_size or isinstance(other, (int, float))):
            return function(self.own(), other)
        mine, theirs = self._find, other._find if is_size else lambda: other

        def find() -> Any:
            return function(mine(), theirs())

        if type(find()) is not int:
            return self._observer.require(find)
        result = TracedSize(self._observer, find)
        if as_tensor is not None and not is_size:
            result.as_tensor = lambda: function(as_tensor(), other)
        return result


def is_long_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.long


def _define_operators() -> None:
    def converting(function: Callable[[int], Any]) -> Callable[[TracedSize], Any]:
        return lambda size: size._convert(function)

    def combining(function: Callable[[Any, Any], Any]) -> Callable[[TracedSize, Any], Any]:
        return lambda size, other: size._combine(function, other)

    def reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda mine, theirs: function(theirs, mine)

    conversions = (bool, int, float, hash, abs, operator.index, operator.neg)
    for function in conversions:
        setattr(TracedSize, f"__{function.__name__}__", converting(function))
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        setattr(TracedSize, f"__{name}__", combining(getattr(operator, name)))
    for name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow"):
        setattr(TracedSize, f"__{name}__", combining(getattr(operator, name)))
        setattr(TracedSize, f"__r{name}__", combining(reflected(getattr(operator, name))))
    TracedSize.__radd__ = TracedSize.__add__  # type: ignore[method-assign]


_define_operators()
