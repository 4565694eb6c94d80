"""Runs a decoding step, and intercepts each way in which its Python could learn the position."""

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opdeck._utils.devices import is_functionalized
from opdeck._utils.schemas import is_composite
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import (
    Args,
    Kwargs,
    OpOverload,
    TorchDispatchMode,
    as_functional,
    without_modes,
)
from opdeck.graphs.capture import needs_host
from opdeck.graphs.guards.trace import is_mode_frame, is_user_module_name, unrecorded
from opdeck.graphs.size_arguments import with_numbers
from opdeck.graphs.step import UNDISPATCHED_READS

from .conditions import Condition, History
from .padded_dims import PaddedDim, PaddedDims
from .sizes import TracedSize, is_long_tensor

_SHAPE = Tensor.shape.__get__  # type: ignore[attr-defined]
# Most calls ask for one of these, which say nothing of a tensor's sizes or values.
_KINDS = {getattr(Tensor, name).__get__ for name in ("dtype", "device", "is_cpu", "is_nested")}
_COUNTS = {Tensor.numel, torch.numel, Tensor.nelement}
_TEXTS = {Tensor.__repr__, Tensor.__format__}
# These learn a tensor's size without asking for its shape.
_BY_LAYOUT = {
    *(Tensor.nbytes.__get__, Tensor.stride),  # type: ignore[attr-defined]
    *(Tensor.expand_as, Tensor.view_as, Tensor.reshape_as, torch.broadcast_tensors),
}
_SHIFTS = {Tensor.add, Tensor.sub, torch.add, torch.sub}
# Given the size of a padded dimension, these make a tensor that is padded alike.
_SHAPING = {
    *("view", "reshape", "expand", "broadcast_to", "zeros", "ones", "full", "empty"),
    *("new_zeros", "new_ones", "new_full", "new_empty"),
}
_SIZES_AND_HOLDERS = {TracedSize, tuple, list, torch.Size, dict, slice}
_SKIPPED_MODULES = ("torch.", "opdeck.graphs.")  # modules between a model's code and the tracer


class _Current(threading.local):
    tracer: "PositionTracer | None" = None


_current = _Current()


def size_in_step(tensor: Tensor, dim: int) -> int:
    """The size that a cache reports to the model for this tensor, with the step's new tokens."""
    tracer = _current.tracer
    return tensor.shape[dim] if tracer is None else tracer.size_in_step(tensor, dim)


def with_padding_of(source: Tensor, target: Tensor) -> Tensor:
    """Returns `target`, and notes that it is padded like `source`, of which it is a conversion."""
    if (tracer := _current.tracer) is not None:
        tracer.share_padding(source, target)
    return target


def length_in_step(length: Tensor, new: int, asker: FrameType) -> Tensor | int:
    """The length that a cache reports to the code of `asker`: `length` plus `new` tokens.

    Library code accepts a tensor for it. User code may need a number, to look it up in a dict or to
    scale it in double precision, and so gets a `TracedSize`.
    """
    tracer = _current.tracer
    if tracer is not None and tracer.is_user_code(asker):
        return tracer.length_in_step(length, new)
    return length + new  # a new tensor, since the model may add to it in place


class PositionTracer:
    """After `tracing` a step, its graph is valid while all `conditions` hold, unless `obstacle`.

    Args:
        padded_dims: The step's input tensors that have unused slots.
        trusted: The modules whose code, like opdeck's, is written for such tensors.
        length: Returns the number of tokens before the next step.
    """

    def __init__(
        self, padded_dims: PaddedDims, trusted: tuple[str, ...], length: Callable[[], int]
    ) -> None:
        self.conditions: list[Condition] = []
        self.obstacle: str | None = None
        self.inputs: list[Tensor] = []  # of the step's operators, once it has ended
        self.has_drawn = False  # whether the step drew random numbers
        self._padded_dims, self._history = padded_dims, History()
        self._trusted = ("opdeck.", *trusted)
        self._length = length
        self._is_shaping = self._gave_sizes_to_user_code = False
        self._copies: list[Tensor] = []  # copies that the model's code takes for views

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """An obstacle does not end the step, since other ranks may be taking it too."""
        _current.tracer = self
        try:
            with _Functions(self, self._padded_dims.is_functionalized), _Operators(self):
                yield
            if self.obstacle is None and any(copy._version for copy in self._copies):
                self.obstacle = "it writes to a slice that moves with the position"
        finally:
            _current.tracer = None
            with unrecorded():
                self.inputs = self._history.inputs()
            # A size may outlive the step, and must not keep these tensors alive.
            del self._padded_dims, self._history

    @property
    def has_answered(self) -> bool:
        """If so, the capture must run under a tracer too, which gives the code the same sizes."""
        return bool(self.conditions) or self._gave_sizes_to_user_code

    def is_user_code(self, frame: FrameType) -> bool:
        return is_user_module_name(_module_of(_caller(frame)))

    def is_trusted(self, frame: FrameType) -> bool:
        return _module_of(_caller(frame)).startswith(self._trusted)

    def require(self, find: Callable[[], Any]) -> Any:
        self.conditions.append(condition := Condition(find, find()))
        return condition.value

    def size_in_step(self, tensor: Tensor, dim: int) -> Any:
        padded, size = self._padded_dims.of(tensor).get(dim % tensor.dim()), tensor.shape[dim]
        return TracedSize(self, padded.filled, padded) if padded and padded.size == size else size

    def share_padding(self, source: Tensor, target: Tensor) -> None:
        for dim, padded in self._padded_dims.of(source).items():
            self._padded_dims.add(target, dim, padded)

    def length_in_step(self, length: Tensor, new: int) -> Any:
        self._gave_sizes_to_user_code, before = True, self._length
        size = TracedSize(self, lambda: before() + new)
        size.as_tensor = lambda: length + new
        return size

    def _shape_of(self, tensor: Tensor) -> torch.Size:
        self._gave_sizes_to_user_code |= self.is_user_code(sys._getframe())
        sizes: list[Any] = list(tensor.shape)
        is_written = self._padded_dims.is_written(tensor)
        for dim, padded in self._padded_dims.of(tensor).items():
            sizes[dim] = self.size_in_step(tensor, dim)
            if is_written is False and padded.before is not None:
                sizes[dim] = TracedSize(self, padded.before)
            elif is_written and not padded.starts_at_zero:
                self._reject("counts the tokens that a window keeps")
        return torch.Size(sizes)

    def _reject(self, action: str) -> None:
        if self.obstacle is None:
            frame = _caller(sys._getframe())
            owner = frame.f_locals.get("self")
            where = _module_of(frame).rpartition(".")[2] if owner is None else type(owner).__name__
            self.obstacle = f"{where}.{frame.f_code.co_name} {action}"

    def call_function(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if function in UNDISPATCHED_READS:
            self._reject(f"reads a tensor's values on the host, with {function.__name__}()")
        if function in _TEXTS and self.is_user_code(sys._getframe()):
            self._reject("reads a tensor's values on the host, as text")
        is_by_layout = function in _BY_LAYOUT and any(map(self._padded_dims.of, args))
        if is_by_layout and self.is_user_code(sys._getframe()):
            self._reject("uses the layout of its whole cache or mask, unused slots included")
        if args and self._padded_dims.of(args[0]):
            is_size = function == _SHAPE or function is Tensor.size or function is Tensor.__len__
            if (is_size or function in _COUNTS) and not self.is_trusted(sys._getframe()):
                return _measure(function, self._shape_of(args[0]), *args[1:], **kwargs)
        if function is torch.arange and len(args) == 2 and all(map(_is_position, args)):
            return self._positions_between(*map(_as_tensor, args), **kwargs)
        if function in _SHIFTS and args and is_long_tensor(args[0]):
            args = tuple(map(_as_tensor, args))
        if function is Tensor.__getitem__ and (rows := self._rows_between(*args)) is not None:
            return rows
        may_have_sizes = kwargs or not _SIZES_AND_HOLDERS.isdisjoint(map(type, args))
        if may_have_sizes and (sizes := _sizes_in((args, kwargs))):
            return self._call_with_sizes(function, args, kwargs, sizes)
        return function(*args, **kwargs)

    def _positions_between(self, start: Tensor, end: Tensor, **options: Any) -> Tensor:
        """`arange(past, past + count)`, in such a way that Python reads only the count."""
        positions = torch.arange(int(end - start), **options)
        return positions + start.to(positions)

    def _rows_between(self, table: Tensor, index: object) -> Tensor | None:
        """`table[:, past : past + count]` in the same way, or None for any other index."""
        parts = _slices_in(index)
        moving = [dim for dim, part in parts.items() if _is_position(part.start)]
        if len(moving) != 1 or not _is_position((part := parts[moving[0]]).stop) or part.step:
            return None
        indices = index if isinstance(index, tuple) else (index,)
        table = table[tuple(slice(None) if each is part else each for each in indices)]
        start, stop = _as_tensor(part.start), _as_tensor(part.stop)
        if not (start >= 0) & (stop <= table.shape[moving[0]]):
            return None
        positions = self._positions_between(start, stop, device=table.device)
        self._copies.append(rows := table.index_select(moving[0], positions))
        return rows

    def _call_with_sizes(
        self, function: Callable[..., Any], args: Args, kwargs: Kwargs, sizes: list[TracedSize]
    ) -> Any:
        sized_dims = _dims_given_by_sizes(function, args, kwargs)
        is_whole = len(sized_dims) == len(sizes) and all(
            size.padded
            and _fits(size.padded, function, self._padded_dims.of(args[0] if args else None))
            for size in sizes
        )
        if not (is_whole or self.is_trusted(sys._getframe())):
            args, kwargs = with_numbers((args, kwargs), TracedSize, TracedSize.own)
            return function(*args, **kwargs)
        args, kwargs = with_numbers((args, kwargs), TracedSize, TracedSize.real)
        self._is_shaping = True
        try:
            result = function(*args, **kwargs)
        finally:
            self._is_shaping = False
        for dim, size in sized_dims.items():
            if size.padded is not None:
                dim %= result.dim()
                self._padded_dims.add(result, dim, size.padded)
                if function is torch.arange and not size.padded.starts_at_zero:
                    self._padded_dims.add_slot_indices(result)
                if result.shape[dim] != size.padded.size:
                    self._reject("slices a tensor that is shorter than its cache")
        return result

    def call_operator(self, operator: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if operator is torch.ops.aten.lift_fresh.default:  # so that a condition can make it again
            operator = torch.ops.aten.lift_fresh_copy.default
        tensors = tensors_in((args, kwargs))
        is_read = needs_host(operator, args, kwargs)
        name, tags = operator.overloadpacket.__name__, operator.tags
        if is_read and torch.Tag.data_dependent_output in tags:
            with without_modes():  # a capture would refuse
                result = operator(*args, **kwargs)
        else:
            result = operator(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in tags and "attention" not in name:
            self.has_drawn = True
            self._reject("draws random numbers")
        if padded_tensors := self._padded_dims.among(tensors):
            is_trusted = self._is_shaping or self.is_trusted(sys._getframe())
            if not self._padded_dims.follow(operator, args, padded_tensors, result, is_trusted):
                self._reject(f"applies {name} to its whole cache or mask, unused slots included")
        if is_read and self.obstacle is None:
            can_ask = all(tensor.is_cpu for tensor in tensors)  # a device would have to synchronize
            if can_ask and (condition := self._history.condition(operator, args, kwargs, result)):
                self.conditions.append(condition)
            else:
                self._reject("needs a tensor's values on the host")
        self._history.add(operator, args, kwargs, result)
        return result


class _Functions(TorchFunctionMode):
    def __init__(self, tracer: PositionTracer, is_functionalized: bool) -> None:
        super().__init__()
        self._tracer, self._is_functionalized = tracer, is_functionalized

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if func in _KINDS:
            return func(*args)
        result = self._tracer.call_function(func, args, kwargs or {})
        # Under a dispatch mode, a lazy device's factories may leave out the functional wrapper.
        if self._is_functionalized and type(result) is Tensor and is_functionalized(result.device):
            return as_functional(result)
        return result


class _Operators(TorchDispatchMode):
    def __init__(self, tracer: PositionTracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if is_composite(func):  # inference mode does not decompose these
            with self:
                return func.decompose(*args, **kwargs or {})
        return self._tracer.call_operator(func, args, kwargs or {})


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _caller(frame: FrameType) -> FrameType:
    while frame.f_back and (_module_of(frame).startswith(_SKIPPED_MODULES) or is_mode_frame(frame)):
        frame = frame.f_back
    return frame


def _measure(function: Callable[..., Any], shape: torch.Size, dim: int | None = None) -> object:
    if function in _COUNTS:
        return math.prod(shape)
    if function is Tensor.__len__:
        return int(shape[0])
    return shape if dim is None else shape[dim]


def _dims_given_by_sizes(
    function: Callable[..., Any], args: Args, kwargs: Kwargs
) -> dict[int, TracedSize]:
    """The result's dimensions whose size is a `TracedSize` argument, and which can be padded."""
    if getattr(function, "__name__", "") in _SHAPING:
        given = (value for value in (*args, kwargs.get("size")) if isinstance(value, (tuple, list)))
        shape = next(given, [value for value in args if not isinstance(value, Tensor)])
        return {at - len(shape): size for at, size in enumerate(shape) if type(size) is TracedSize}
    if function is torch.arange and (len(args) == 1 or (len(args) == 2 and _is_zero(args[0]))):
        return {0: args[-1]} if type(args[-1]) is TracedSize else {}
    parts = _slices_in(args[1]) if function is Tensor.__getitem__ else {}
    return {
        dim: part.stop
        for dim, part in parts.items()
        if _is_zero(part.start) and type(part.stop) is TracedSize and part.step is None
    }


def _slices_in(index: object) -> dict[int, slice]:
    """The slices by the result's dimension, if the index has only slices and new axes."""
    slices, dim = {}, 0
    indices = index if isinstance(index, tuple) else (index,)
    for at, each in enumerate(indices):
        if each is ...:
            dim = at - len(indices)
        elif isinstance(each, slice):
            slices[dim] = each
        elif each is not None:
            return {}
        dim += 1
    return slices


def _fits(padded: PaddedDim, function: Callable[..., Any], sources: dict[int, PaddedDim]) -> bool:
    """Whether `x[:size]` keeps the model's tokens: they start at slot 0, or nothing is cut."""
    if function is not Tensor.__getitem__:
        return True
    padded_dims = [padded, *sources.values()]
    is_uncut = len(padded_dims) == 2 and padded_dims[0].size == padded_dims[1].size
    return is_uncut or all(each.starts_at_zero for each in padded_dims)


def _is_position(value: object) -> bool:
    if type(value) is TracedSize:
        return value.as_tensor is not None
    return isinstance(value, Tensor) and value.dim() == 0 and value.dtype is torch.long


def _as_tensor(value: Any) -> Any:
    return value.as_tensor() if type(value) is TracedSize and value.as_tensor else value


def _is_zero(start: object) -> bool:
    return start is None or (type(start) is int and start == 0)


def _sizes_in(value: object) -> list[TracedSize]:
    """It is not recursive, since it runs for many torch calls, mostly under a slow trace."""
    sizes: list[TracedSize] = []
    pending: list[Any] = [value]
    while pending:
        kind = type(item := pending.pop())
        if kind is TracedSize:
            sizes.append(item)
        elif kind in (tuple, list, torch.Size):
            pending += item
        elif kind is dict:
            pending += item.values()
        elif kind is slice:
            pending += item.start, item.stop, item.step
    return sizes
