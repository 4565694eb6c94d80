"""Notes each size that a block's Python uses for anything but the shape of a view.

Two runs on different shapes note the same sizes only if no branch, loop or slice depended on the
shapes.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opdeck._utils.torch_internals import Args, Kwargs
from opdeck.graphs.guards.trace import is_mode_frame, is_own_name
from opdeck.graphs.size_arguments import with_numbers
from opdeck.graphs.step import UNDISPATCHED_READS

from .placeholders import Untraceable

_HOST_READS = {*UNDISPATCHED_READS, Tensor.data_ptr}
_INDEXING = {Tensor.__getitem__, Tensor.__setitem__}
_SIZES = {Tensor.shape.__get__, Tensor.size}  # type: ignore[attr-defined]


class _Size(torch.SymInt):
    """A size that notes each use of its value.

    It is a `SymInt`, since `range` reads an `int` subclass without calling any method, and torch's
    functions accept no other class.
    """

    def __init__(self, value: int, uses: list[object]) -> None:
        self.value, self._uses = value, uses

    def used(self) -> int:
        self._uses.append(self.value)
        return self.value

    @property
    def node(self) -> object:  # every method of torch's that is not replaced below reads it
        raise Untraceable("it computes with a size")


def _define(name: str, function: Callable[..., object], *, is_reflected: bool = False) -> None:
    def method(size: _Size, *others: object) -> object:
        return function(*others, size.used()) if is_reflected else function(size.used(), *others)

    setattr(_Size, f"__{name}__", method)


for _name in ("index", "neg", "eq", "ne", "lt", "le", "gt", "ge"):
    _define(_name, getattr(operator, _name))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _define(_name, getattr(operator, _name))
    _define(f"r{_name}", getattr(operator, _name), is_reflected=True)
for _conversion in (int, float, bool, hash, repr):
    _define(_conversion.__name__, _conversion)


def plain(item: object) -> Any:
    """Replaces each traced size in `item` by its number, which counts as a use."""
    return with_numbers(item, _Size, _Size.used)


class SizeTracer(TorchFunctionMode):
    def __init__(self, uses: list[object]) -> None:
        super().__init__()
        self._uses = uses

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        args, kwargs = with_numbers((args, kwargs or {}), _Size, operator.attrgetter("value"))
        result = func(*args, **kwargs)
        asker = sys._getframe(1)
        while asker.f_back and is_mode_frame(asker):
            asker = asker.f_back
        # opdeck's own code uses sizes only to choose between equivalent kernels.
        if is_own_name(asker.f_globals.get("__name__", "")):
            return result
        if func in _HOST_READS:
            raise Untraceable("it reads a tensor's values")
        if func in _INDEXING:
            self._note_bounds(args[0].shape, args[1])
        if func in _SIZES:
            if isinstance(result, int):
                return _Size(result, self._uses)
            sizes: list[Any] = [_Size(size, self._uses) for size in result]
            return torch.Size(sizes)
        if not _has_tensors(result):  # such as a count or a stride
            self._uses.append(result)
        return result

    def _note_bounds(self, shape: torch.Size, index: object) -> None:
        """torch makes no view for `x[:, :4096]` until `x` is longer than that."""
        items = [item for item in (index if type(index) is tuple else (index,)) if item is not None]
        dim = 0
        for item in items:
            if type(item) is slice and item != slice(None):
                self._uses.append(shape[dim])
            dim += len(shape) - len(items) + 1 if item is Ellipsis else 1


def _has_tensors(result: object) -> bool:
    parts = result if isinstance(result, (tuple, list)) else (result,)
    return any(isinstance(part, Tensor) for part in parts)
