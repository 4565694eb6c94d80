"""The torch operators that work on a quantized weight's codes. One that gives None falls back on
the float values."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from opdeck.ops.linear.layout import BLOCK, Codes, Layout

from .algorithms.fitting import quantize_matrix
from .packings.registry import PACKINGS
from .weight import (
    COPY,
    HANDLERS,
    VIEW,
    WEIGHT,
    QuantizedWeight,
    codes_of,
    each_matrix,
    from_codes,
    like,
    look_up,
    parts_of,
    repacked,
)
from .writes import refusal


def _handles(*names: str) -> Any:
    def register(function: Callable[..., Any]) -> Any:
        HANDLERS.update(dict.fromkeys(names, function))
        return function

    return register


@_handles("aten::detach", "aten::alias")
def _alias(func: Any, weight: QuantizedWeight, parts: Sequence[Tensor] = ()) -> Tensor:
    return like(weight, parts or parts_of(weight), VIEW if weight._role == VIEW else WEIGHT)


@_handles("aten::clone", "aten::_to_copy")
def _copy(
    func: Any, weight: QuantizedWeight, dtype: Any = None, device: Any = None, **_: Any
) -> Any:
    if weight.packing == "float" or not (dtype := dtype or weight.dtype).is_floating_point:
        return None
    moved = weight if device is None else repacked(weight, device)
    shared = set(map(id, parts_of(weight)))
    parts = [part.clone() if id(part) in shared else part for part in parts_of(moved)]
    return QuantizedWeight(parts, moved.packing, weight._layout, dtype, COPY)


@_handles("aten::copy_")
def _copy_into(
    func: Any, weight: QuantizedWeight, values: Tensor, non_blocking: bool = False
) -> Any:
    scheme = [(part.shape, part.dtype) for part in parts_of(weight)]

    def fits(parts: Sequence[Tensor]) -> bool:
        return [(part.shape, part.dtype) for part in parts] == scheme

    if weight._role == VIEW or weight.packing == "float":
        return None
    parts: Sequence[Tensor] = ()
    if isinstance(values, QuantizedWeight) and values._layout == weight._layout:
        wanted = weight.packing if weight.packing in PACKINGS else ""
        parts = parts_of(repacked(values, weight.device, wanted))
    if not fits(parts):
        if weight._role == COPY:
            return None
        values = torch.empty_like(weight).copy_(values)
        if weight.is_meta or torch.equal(values, weight):  # rounding again might move them
            return weight
        layout, packing = weight._layout, weight.packing
        parts = each_matrix(lambda m: quantize_matrix(m, layout, packing), [values], weight)
    if not fits(parts):
        raise refusal("given float values in this scheme")
    for own, part in zip(parts_of(weight), parts, strict=True):
        own.copy_(part)
    return weight


@_handles("c10d::broadcast_")
def _broadcast(func: Any, weights: list[QuantizedWeight], *rest: Any) -> Any:
    # A view of floats is DDP's flat bucket, which may be written.
    if weights[0]._role == VIEW and weights[0].packing != "float":
        raise refusal()
    for part in parts_of(weights[0]):
        (work := func([part], *rest)[1]).wait()
    return weights, work


@_handles("aten::embedding")
def _embedding(func: Any, weight: QuantizedWeight, indices: Tensor, *_: Any) -> Tensor | None:
    return look_up(weight, indices) if _is_matrix(weight) else None


@_handles("aten::select.int")
def _select(func: Any, weight: QuantizedWeight, dim: int, index: int) -> Tensor | None:
    if weight.packing == "float" or weight.dim() != 3 or dim % 3:
        return None
    return _alias(func, weight, [part[index] for part in parts_of(weight)])


@_handles("aten::squeeze", "aten::squeeze.dim")
def _squeeze(func: Any, weight: QuantizedWeight, *dim: int) -> Tensor | None:
    left = func(torch.empty(weight.shape, device="meta"), *dim).shape
    return _select(func, weight, 0, 0) if weight.shape == (1, *left) else None


@_handles("aten::unbind.int")
def _unbind(func: Any, weight: QuantizedWeight, dim: int = 0) -> list[Tensor]:
    return [weight.select(dim, index) for index in range(weight.shape[dim])]


@_handles("aten::split.Tensor", "aten::split_with_sizes")
def _split(func: Any, weight: QuantizedWeight, sizes: Any, dim: int = 0) -> list[Tensor]:
    outline = torch.empty(weight.shape, device="meta")
    sizes = [piece.shape[dim] for piece in func(outline, sizes, dim)]
    starts = accumulate(sizes, initial=0)
    return [weight.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@_handles("aten::slice.Tensor")
def _slice(
    func: Any,
    weight: QuantizedWeight,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> Tensor | None:
    taken, axis = range(weight.shape[dim])[start:end:step], dim % weight.dim() - weight.dim()
    if weight.packing == "float" or not taken or step != 1:
        return None
    if axis == -3:  # some of the experts
        return _alias(func, weight, [part[start:end] for part in parts_of(weight)])
    if weight.packing not in PACKINGS:
        return None
    own = layout = weight._layout
    rows, columns, groups = slice(start, end), slice(None), slice(None)
    if axis == -2:
        layout = own._replace(out_features=len(taken))
    else:
        # A cut inside a group makes smaller ones, which repeat its scale.
        within_one = taken[0] // own.group_size == taken[-1] // own.group_size
        size = len(taken) if within_one else math.gcd(own.group_size, taken[0])
        if size % BLOCK and size != own.group_size and not within_one:
            return None
        layout = own._replace(in_features=len(taken), group_size=min(size, len(taken)))
        rows, columns, groups = columns, rows, [c // own.group_size for c in taken[::size]]  # type: ignore[assignment]

    def cut(*parts: Tensor) -> Sequence[Tensor]:
        values, *whole = PACKINGS[weight.packing].unpack(*parts, own)
        grid: Any = [part if part is None else part[rows][:, groups] for part in whole]
        return PACKINGS[weight.packing].pack(Codes(values[rows, columns], *grid), layout)

    parts = each_matrix(cut, parts_of(weight), weight)
    return QuantizedWeight(parts, weight.packing, layout, weight.dtype, VIEW)


@_handles("aten::cat")
def _cat(func: Any, weights: list[Any], dim: int = 0) -> Tensor | None:
    """Rows of one scheme, columns that meet between blocks, experts, or a single piece."""
    first = weights[0]
    if len(weights) == 1:
        return first.clone()
    if all(map(_is_matrix, weights)) and dim % 2 == 1:
        return _side_by_side(weights)
    if first.dim() == 3 and dim % 3 == 0 and {type(w) for w in weights} == {QuantizedWeight}:
        return _stack(func, [matrix for stack in weights for matrix in stack])
    if dim % first.dim() != first.dim() - 2 or not _are_alike(weights):
        return None
    if first.dim() == 3:
        return torch.stack([torch.cat(each) for each in zip(*weights, strict=True)])
    pieces, (order, *others) = zip(*map(codes_of, weights), strict=True)
    if order is not None and not all(map(order.equal, others)):
        return None
    joined = (None if each[0] is None else torch.cat(each) for each in zip(*pieces, strict=True))
    layout = Layout(sum(map(len, weights)), *first._layout[1:])
    weight = from_codes(Codes(*joined), layout, first.dtype, order)  # type: ignore[arg-type]
    return like(weight, parts_of(weight), COPY)


def _side_by_side(weights: list[QuantizedWeight]) -> Tensor | None:
    """In groups so small that each has one piece's scale."""
    *others, last = weights
    sizes = [size for w in others for size in (w.group_size, w.shape[1])]
    size = math.gcd(*sizes, *[last.group_size] * (last.group_size < last.shape[1]))
    pieces, orders = zip(*map(codes_of, weights), strict=True)
    kinds = {
        (w.bits, w.dtype, len(w), c.offset is None) for w, c in zip(weights, pieces, strict=True)
    }
    if size % BLOCK or len(kinds) > 1 or any(order is not None for order in orders):
        return None
    groups = [[at // w.group_size for at in range(0, w.shape[1], size)] for w in weights]
    values, *grids = zip(*pieces, strict=True)
    joined: Any = [
        None
        if each[0] is None
        else torch.cat([g[:, at] for g, at in zip(each, groups, strict=True)], 1)
        for each in grids
    ]
    layout = Layout(len(last), sum(w.shape[1] for w in weights), last.bits, size)
    weight = from_codes(Codes(torch.cat(values, 1), *joined), layout, last.dtype)
    return like(weight, parts_of(weight), COPY)


@_handles("aten::stack")
def _stack(func: Any, weights: list[Any], dim: int = 0) -> Tensor | None:
    if dim % 3 or not _are_alike(weights) or {w.shape for w in weights} != {weights[0].shape[-2:]}:
        return None
    parts = [torch.stack(each) for each in zip(*map(parts_of, weights), strict=True)]
    return like(weights[0], parts, COPY)


def _are_alike(weights: list[Any]) -> bool:
    """Whether they are quantized, and differ at most in their number of rows."""
    if not all(isinstance(w, QuantizedWeight) and w.packing != "float" for w in weights):
        return False
    lasts = ((w, parts_of(w)[-1]) for w in weights)
    schemes = {
        (w.packing, w._layout[1:], w.dtype, w.shape[:-2], p.dtype, p.shape[-1]) for w, p in lasts
    }
    return len(schemes) == 1


def _is_matrix(weight: Any) -> bool:
    return isinstance(weight, QuantizedWeight) and weight.packing != "float" and weight.dim() == 2
