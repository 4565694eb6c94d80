"""Runs a step, and sees each way in which its Python could learn the position."""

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
from opdeck.graphs.guards.trace import is_mode_frame, is_outside_name, unrecorded
from opdeck.graphs.size_arguments import with_numbers

from .conditions import Condition, History
from .rooms import Room, Rooms
from .sizes import Size, is_long_tensor

_SHAPE = Tensor.shape.__get__  # type: ignore[attr-defined]
# Most calls ask for one of these, which say nothing of a tensor's sizes or values.
_KINDS = {getattr(Tensor, name).__get__ for name in ("dtype", "device", "is_cpu", "is_nested")}
_COUNTS = {Tensor.numel, torch.numel, Tensor.nelement}
_UNSEEN_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}  # by the dispatcher
_TEXTS = {Tensor.__repr__, Tensor.__format__}
# These learn a tensor's size without asking for its shape.
_BY_LAYOUT = {
    *(Tensor.nbytes.__get__, Tensor.stride),  # type: ignore[attr-defined]
    *(Tensor.expand_as, Tensor.view_as, Tensor.reshape_as, torch.broadcast_tensors),
}
_SHIFTS = {Tensor.add, Tensor.sub, torch.add, torch.sub}
# Given a room's size, these make a tensor with that room.
_SHAPING = {
    *("view", "reshape", "expand", "broadcast_to", "zeros", "ones", "full", "empty"),
    *("new_zeros", "new_ones", "new_full", "new_empty"),
}
_SIZES_AND_HOLDERS = {Size, tuple, list, torch.Size, dict, slice}
_PASSING_ON = ("torch.", "opdeck.graphs.")  # modules between a model's code and the watch


class _Current(threading.local):
    watch: "Watch | None" = None


_current = _Current()


def size_in_step(tensor: Tensor, dim: int) -> int:
    """For trusted code that tells a model's how large a cache's tensor is with the new tokens."""
    watch = _current.watch
    return tensor.shape[dim] if watch is None else watch.size_in_step(tensor, dim)


def with_rooms_of(source: Tensor, twin: Tensor) -> Tensor:
    """For trusted code that gives a model's another form of a cache's tensor, place for place."""
    if (watch := _current.watch) is not None:
        watch.share_rooms(source, twin)
    return twin


def length_in_step(length: Tensor, new: int, asker: FrameType) -> Tensor | int:
    """What the code of `asker` is told that a cache holds, with `new` tokens beside its `length`.

    The libraries' code takes a tensor for that. Other code may take it for a number, and look it up
    in a dict or scale it in double precision.
    """
    watch = _current.watch
    if watch is not None and watch.is_outside(asker):
        return watch.length_in_step(length, new)
    return length + new  # a new tensor, since the model may add to it in place


class Watch:
    """opdeck's code is written for tensors with `rooms`, and so is that of the `trusted` modules.

    A graph of the step is right while the `conditions` hold, unless there is an `objection`.
    `length` gives the number of tokens before the step that is to come.
    """

    def __init__(self, rooms: Rooms, trusted: tuple[str, ...], length: Callable[[], int]) -> None:
        self.conditions: list[Condition] = []
        self.objection: str | None = None
        self.inputs: list[Tensor] = []  # of the step's operators, once it has ended
        self.has_drawn = False  # random numbers
        self._rooms, self._history = rooms, History()
        self._trusted = ("opdeck.", *trusted)
        self._length = length
        self._is_shaping = self._has_told_outside_code = False
        self._copies: list[Tensor] = []  # which the code takes for views

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """An objection does not end the step, which other ranks may be taking too."""
        _current.watch = self
        try:
            with _Functions(self, self._rooms.is_functionalized), _Operators(self):
                yield
            if self.objection is None and any(copy._version for copy in self._copies):
                self.objection = "it writes to a slice that moves with the position"
        finally:
            _current.watch = None
            with unrecorded():
                self.inputs = self._history.inputs()
            del self._rooms, self._history  # a size may outlive the step, and must not hold these

    @property
    def has_answered(self) -> bool:
        """If so, the capture must run under a watch too, which gives the code the same answers."""
        return bool(self.conditions) or self._has_told_outside_code

    def is_outside(self, frame: FrameType) -> bool:
        return is_outside_name(_module_of(_caller(frame)))

    def is_trusted(self, frame: FrameType) -> bool:
        return _module_of(_caller(frame)).startswith(self._trusted)

    def require(self, find: Callable[[], Any]) -> Any:
        self.conditions.append(condition := Condition(find, find()))
        return condition.value

    def size_in_step(self, tensor: Tensor, dim: int) -> Any:
        room, size = self._rooms.of(tensor).get(dim % tensor.dim()), tensor.shape[dim]
        return Size(self, room.filled, room) if room and room.size == size else size

    def share_rooms(self, source: Tensor, twin: Tensor) -> None:
        for dim, room in self._rooms.of(source).items():
            self._rooms.add(twin, dim, room)

    def length_in_step(self, length: Tensor, new: int) -> Any:
        self._has_told_outside_code, before = True, self._length
        size = Size(self, lambda: before() + new)
        size.as_tensor = lambda: length + new
        return size

    def _shape_of(self, tensor: Tensor) -> torch.Size:
        self._has_told_outside_code |= self.is_outside(sys._getframe())
        sizes: list[Any] = list(tensor.shape)
        is_written = self._rooms.is_written(tensor)
        for dim, room in self._rooms.of(tensor).items():
            sizes[dim] = self.size_in_step(tensor, dim)
            if is_written is False and room.before is not None:
                sizes[dim] = Size(self, room.before)
            elif is_written and not room.starts_at_zero:
                self._object("counts the tokens that a window keeps")
        return torch.Size(sizes)

    def _object(self, deed: str) -> None:
        if self.objection is None:
            frame = _caller(sys._getframe())
            owner = frame.f_locals.get("self")
            where = _module_of(frame).rpartition(".")[2] if owner is None else type(owner).__name__
            self.objection = f"{where}.{frame.f_code.co_name} {deed}"

    def call_function(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if function in _UNSEEN_READS:
            self._object(f"reads a tensor's values on the host, with {function.__name__}()")
        if function in _TEXTS and self.is_outside(sys._getframe()):
            self._object("reads a tensor's values on the host, as text")
        is_by_layout = function in _BY_LAYOUT and any(map(self._rooms.of, args))
        if is_by_layout and self.is_outside(sys._getframe()):
            self._object("uses the layout of its whole cache or mask, empty places included")
        if args and self._rooms.of(args[0]):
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
        """`arange(past, past + count)`, of which only the count is then read."""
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
        self, function: Callable[..., Any], args: Args, kwargs: Kwargs, sizes: list[Size]
    ) -> Any:
        places = _places_of_rooms(function, args, kwargs)
        is_whole = len(places) == len(sizes) and all(
            size.room and _fits(size.room, function, self._rooms.of(args[0] if args else None))
            for size in sizes
        )
        if not (is_whole or self.is_trusted(sys._getframe())):
            args, kwargs = with_numbers((args, kwargs), Size, Size.own)
            return function(*args, **kwargs)
        args, kwargs = with_numbers((args, kwargs), Size, Size.real)
        self._is_shaping = True
        try:
            result = function(*args, **kwargs)
        finally:
            self._is_shaping = False
        for dim, size in places.items():
            if size.room is not None:
                dim %= result.dim()
                self._rooms.add(result, dim, size.room)
                if function is torch.arange and not size.room.starts_at_zero:
                    self._rooms.add_numbering(result)
                if result.shape[dim] != size.room.size:
                    self._object("slices a tensor that is shorter than its cache")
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
            self._object("draws random numbers")
        if roomy := self._rooms.among(tensors):
            is_trusted = self._is_shaping or self.is_trusted(sys._getframe())
            if not self._rooms.follow(operator, args, roomy, result, is_trusted):
                self._object(f"applies {name} to its whole cache or mask, empty places included")
        if is_read and self.objection is None:
            can_ask = all(tensor.is_cpu for tensor in tensors)  # elsewhere, asking would wait
            if can_ask and (condition := self._history.condition(operator, args, kwargs, result)):
                self.conditions.append(condition)
            else:
                self._object("needs a tensor's values on the host")
        self._history.add(operator, args, kwargs, result)
        return result


class _Functions(TorchFunctionMode):
    def __init__(self, watch: Watch, is_functionalized: bool) -> None:
        super().__init__()
        self._watch, self._is_functionalized = watch, is_functionalized

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if func in _KINDS:
            return func(*args)
        result = self._watch.call_function(func, args, kwargs or {})
        # Under a dispatch mode, a lazy device's factories may leave out the functional wrapper.
        if self._is_functionalized and type(result) is Tensor and is_functionalized(result.device):
            return as_functional(result)
        return result


class _Operators(TorchDispatchMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if is_composite(func):  # whole only in inference mode
            with self:
                return func.decompose(*args, **kwargs or {})
        return self._watch.call_operator(func, args, kwargs or {})


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _caller(frame: FrameType) -> FrameType:
    while frame.f_back and (_module_of(frame).startswith(_PASSING_ON) or is_mode_frame(frame)):
        frame = frame.f_back
    return frame


def _measure(function: Callable[..., Any], shape: torch.Size, dim: int | None = None) -> object:
    if function in _COUNTS:
        return math.prod(shape)
    if function is Tensor.__len__:
        return int(shape[0])
    return shape if dim is None else shape[dim]


def _places_of_rooms(function: Callable[..., Any], args: Args, kwargs: Kwargs) -> dict[int, Size]:
    """The result's dimensions that take a size as it is, and so can have empty places instead."""
    if getattr(function, "__name__", "") in _SHAPING:
        given = (value for value in (*args, kwargs.get("size")) if isinstance(value, (tuple, list)))
        shape = next(given, [value for value in args if not isinstance(value, Tensor)])
        return {at - len(shape): size for at, size in enumerate(shape) if type(size) is Size}
    if function is torch.arange and (len(args) == 1 or (len(args) == 2 and _is_zero(args[0]))):
        return {0: args[-1]} if type(args[-1]) is Size else {}
    parts = _slices_in(args[1]) if function is Tensor.__getitem__ else {}
    return {
        dim: part.stop
        for dim, part in parts.items()
        if _is_zero(part.start) and type(part.stop) is Size and part.step is None
    }


def _slices_in(index: object) -> dict[int, slice]:
    """By the result's dimension, for an index that has only slices and new axes."""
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


def _fits(room: Room, function: Callable[..., Any], sources: dict[int, Room]) -> bool:
    """A slice from the front has the model's tokens if both start at the first, or it cuts none."""
    if function is not Tensor.__getitem__:
        return True
    rooms = [room, *sources.values()]
    is_uncut = len(rooms) == 2 and rooms[0].size == rooms[1].size
    return is_uncut or all(each.starts_at_zero for each in rooms)


def _is_position(value: object) -> bool:
    if type(value) is Size:
        return value.as_tensor is not None
    return isinstance(value, Tensor) and value.dim() == 0 and value.dtype is torch.long


def _as_tensor(value: Any) -> Any:
    return value.as_tensor() if type(value) is Size and value.as_tensor else value


def _is_zero(start: object) -> bool:
    return start is None or (type(start) is int and start == 0)


def _sizes_in(value: object) -> list[Size]:
    """It runs for many calls of torch's, mostly under a trace, and so calls no Python itself."""
    sizes: list[Size] = []
    pending: list[Any] = [value]
    while pending:
        kind = type(item := pending.pop())
        if kind is Size:
            sizes.append(item)
        elif kind in (tuple, list, torch.Size):
            pending += item
        elif kind is dict:
            pending += item.values()
        elif kind is slice:
            pending += item.start, item.stop, item.step
    return sizes
