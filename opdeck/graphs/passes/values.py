"""The passes' representation of recorded steps, in which a tensor is a view of a `Buffer`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, UntypedStorage

from opdeck._utils.torch_internals import OpOverload

# Of a new tensor, in bytes. A vendor's library may sum in another order at another alignment.
ALIGNMENT = 64

_Leaf = TypeVar("_Leaf")


@dataclass(eq=False, repr=False, slots=True)
class Buffer:
    """One storage. Only a buffer that is not `held` may be moved, shared or left unwritten."""

    nbytes: int
    held: UntypedStorage | None = None  # its memory, if anything outside the graph has it
    is_older: bool = False  # than the graph, as weights and inputs are
    maker: Node | None = None
    readers: list[Node] = field(default_factory=list)
    writers: list[Node] = field(default_factory=list)  # in place, so the maker is none of them


class Value(NamedTuple):
    """A tensor's dtype and layout within a buffer. It holds no memory."""

    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def new(cls, shape: Sequence[int], dtype: torch.dtype) -> Value:
        """A contiguous one in a buffer of its own."""
        buffer = Buffer(math.prod(shape) * dtype.itemsize)
        return cls(buffer, dtype, tuple(shape), contiguous_strides(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.is_same(self._replace(strides=contiguous_strides(self.shape)))

    def is_like(self, other: Value) -> bool:
        return self.dtype is other.dtype and self.shape == other.shape

    def is_same(self, other: Value) -> bool:
        """Whether they are one view. The stride of a dimension of size 1 does not count."""
        if not (
            self.buffer is other.buffer and self.offset == other.offset and self.is_like(other)
        ):
            return False
        triples = zip(self.shape, self.strides, other.strides, strict=True)
        return all(size == 1 or own == others for size, own, others in triples)

    def is_reshape_of(self, other: Value) -> bool:
        """Whether they are one view, or contiguous views of the same values."""
        if self.is_same(other):
            return True
        is_alike = self[:2] == other[:2] and self.offset == other.offset
        return is_alike and self.numel == other.numel and self.is_contiguous and other.is_contiguous

    def columns(self, first: int, count: int, step: int = 1) -> Value:
        """A slice of the last dimension."""
        *strides, last = self.strides
        shape, offset = (*self.shape[:-1], count), self.offset + first * last
        return Value(self.buffer, self.dtype, shape, (*strides, last * step), offset)

    def permuted(self, order: Sequence[int]) -> Value:
        shape, strides = (tuple(each[dim] for dim in order) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def reshaped(self, shape: Sequence[int]) -> Value:
        """The value must be contiguous."""
        return self._replace(shape=tuple(shape), strides=contiguous_strides(shape))

    def expanded(self, shape: Sequence[int]) -> Value:
        added = len(shape) - len(self.shape)
        pairs = zip(self.shape, self.strides, strict=True)
        strides = (0,) * added + tuple(0 if size == 1 else stride for size, stride in pairs)
        return self._replace(shape=tuple(shape), strides=strides)

    def on(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


@dataclass(frozen=True)
class PythonCall:
    """A call that a block's program leaves to Python. `source` has `{}` for each tensor."""

    source: str
    takes_any_strides: bool = False
    namespace: ClassVar[str] = "python"
    tags: ClassVar[tuple[()]] = ()


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """A `Step` with a `Value` in the place of each plain tensor."""

    operator: OpOverload
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[Any]  # None where a result was written in place
    at: int = -1  # its index in the graph
    is_barrier: bool = False  # it may touch any memory that is held, so nothing moves past it
    reads: list[Value] = field(default_factory=list)  # all its arguments, written ones included
    writes: list[Value] = field(default_factory=list)  # in place

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.operator.tags

    @property
    def is_pure(self) -> bool:
        """Whether it does nothing but make its results from its arguments."""
        return bool(self.outputs) and not (self.is_barrier or self.writes or self.is_random)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return tuple(strides)


def has_plain_memory(tensor: Tensor) -> bool:
    """Whether its storage, shape and strides say all about it."""
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether native code can read it."""
    return tensor.is_cpu and has_plain_memory(tensor)


def mapped(item: object, kind: type[_Leaf], function: Callable[[_Leaf], object]) -> Any:
    """torch's tree_map, for arguments only and several times as fast."""
    if isinstance(item, kind):
        return function(item)
    if isinstance(item, (list, tuple)):
        return [mapped(each, kind, function) for each in item]
    if isinstance(item, dict):
        return {name: mapped(each, kind, function) for name, each in item.items()}
    return item


def values_in(item: object) -> list[Value]:
    found: list[Value] = []
    mapped(item, Value, found.append)
    return found
