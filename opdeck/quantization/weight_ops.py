"""The ATen operators on a quantized weight, as `__torch_dispatch__` receives them.

Those in `_OPERATORS` keep the codes. Any other operator, and any handler that returns None, falls
back to the dequantized values.
"""

import contextlib
from collections.abc import Callable
from itertools import accumulate
from operator import attrgetter

import torch
from torch import Tensor

from opdeck._utils.devices import is_functionalized
from opdeck._utils.schemas import is_composite
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import (
    Args,
    Kwargs,
    OpOverload,
    aliasing_restored,
    is_fake,
    tree_map_only,
)
from opdeck.ops.linear.packings import compact
from opdeck.ops.linear.packings.schemes import SCHEMES

from .algorithms.fitting import quantize_matrices
from .packed_tensor import PackedTensor, Role, has_codes
from .packings import slicing
from .packings.matrix import FLOAT, PackedMatrix, Parts
from .packings.registry import COMPACT, PACKINGS
from .packings.stored import described_by, numbers_of
from .writes import gives_views, refusal, written_by

_UNCHANGED = contextlib.nullcontext()


def run_operator(func: OpOverload, args: Args, kwargs: Kwargs) -> object:
    if is_composite(func):  # these arrive undecomposed only in inference mode
        return func.decompose(*args, **kwargs)
    tensors = tensors_in(args)
    first = tensors[0] if tensors else None
    aliasing = _aliasing_for(tensors, kwargs.get("device"))
    if not isinstance(first, PackedTensor):
        with aliasing:
            return _on_floats(func, args, kwargs, first)
    # A view must be an inference tensor exactly if its base is one.
    is_view = gives_views(func)
    mode = torch.inference_mode(first.is_inference()) if is_view else _UNCHANGED
    with mode, aliasing:
        handler = _OPERATORS.get(func.name())
        if handler and (result := handler(func, *args, **kwargs)) is not None:
            return result
        result = _on_floats(func, args, kwargs, first)
        if not is_view or (first.packing == FLOAT and first.role is Role.COPY):
            return result
        return tree_map_only(Tensor, lambda view: _float_view(view, first), result)


def _aliasing_for(
    tensors: list[Tensor], destination: torch.device | None
) -> contextlib.AbstractContextManager[object]:
    """The context that lets views alias their base on a functionalized (lazy) device."""
    devices = {*map(attrgetter("device"), tensors), destination} - {None, torch.device("cpu")}
    # A fake tensor's device need not exist.
    if devices and not any(map(is_fake, tensors)) and any(map(is_functionalized, devices)):
        return aliasing_restored()
    return _UNCHANGED


def _alias(func: OpOverload, weight: PackedTensor) -> Tensor:
    return _sharing(weight.matrix, weight)


def _copy(
    func: OpOverload,
    weight: PackedTensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor | None:
    dtype = dtype or weight.dtype
    if weight.packing == FLOAT or not dtype.is_floating_point:
        return None
    own = weight.matrix.unprepared()
    moved = own if device is None else own.to(device)
    shared = set(map(id, own.parts))
    parts = [part.clone() if id(part) in shared else part for part in moved.parts]
    return weight.derive(moved._replace(parts=parts), dtype, Role.COPY)


def _copy_into(
    func: OpOverload, weight: PackedTensor, values: Tensor, non_blocking: bool = False
) -> Tensor | None:
    """`copy_`: take the codes of a weight in the same scheme, or else quantize the values."""
    if weight.role is Role.VIEW or weight.packing == FLOAT:
        return None
    own = weight.matrix
    packing = own.compact_packing or own.unprepared().packing

    def fits(parts: Parts) -> bool:
        return [(p.shape, p.dtype) for p in parts] == [(p.shape, p.dtype) for p in own.parts]

    parts: Parts = ()
    if has_codes(values) and values.code_layout == own.layout:
        given = values.matrix.unprepared()
        # The tiles of two compact schemes may have one shape.
        if given.packing == packing or not COMPACT & {given.packing, packing}:
            moved = given.to(own.device, packing if packing in PACKINGS else "")
            parts = moved.prepared_for(weight.dtype).parts
    if not fits(parts):
        if weight.role is Role.COPY:
            return None
        values = torch.empty_like(weight).copy_(values)
        if weight.is_meta or torch.equal(values, weight):  # rounding again might move them
            return weight
        if packing in PACKINGS:
            parts = quantize_matrices(values, own.layout, packing).prepared_for(weight.dtype).parts
    if not fits(parts):
        raise refusal("given float values in this scheme")
    for target, part in zip(own.parts, parts, strict=True):
        target.copy_(part)
    return weight


def _broadcast(func: OpOverload, weights: list[PackedTensor], *rest: object) -> object:
    # A view of floats is DDP's flat bucket, which may be written.
    if weights[0].role is Role.VIEW and weights[0].packing != FLOAT:
        raise refusal()
    matrix = weights[0].matrix
    other = _buffer_for_other_scheme(matrix, weights[0].dtype, lambda t: func([t], *rest)[1].wait())
    for part in (other or matrix).parts:  # receive everything first, or the sender would hang
        (work := func([part], *rest)[1]).wait()
    if other is not None:
        raise refusal(f"sent codes of another scheme ({other.packing}; {other.layout})")
    return weights, work


def _buffer_for_other_scheme(
    matrix: PackedMatrix, dtype: torch.dtype, broadcast: Callable[[Tensor], object]
) -> PackedMatrix | None:
    """Broadcast the sender's compact scheme. If it differs, return a buffer for its codes.

    Shapes alone cannot tell, since the tiles of two schemes may have the same shape.
    """
    if (own := matrix.unprepared()).packing not in SCHEMES:
        return None
    broadcast(numbers := torch.tensor(numbers_of(own), device=own.device))
    if (sent := numbers.tolist()) == numbers_of(own):
        return None
    layout, scheme = described_by(sent)
    tiles = own.parts[0].new_zeros(*own.stack, *compact.shape_of(layout, scheme))
    return PackedMatrix([tiles], scheme.packing, layout).prepared_for(dtype)


def _rows(func: OpOverload, weight: PackedTensor, indices: Tensor, *_: object) -> Tensor | None:
    is_matrix = has_codes(weight) and weight.dim() == 2
    return weight.matrix.rows(indices, weight.dtype) if is_matrix else None


def _select(func: OpOverload, weight: PackedTensor, dim: int, index: int) -> Tensor | None:
    if weight.packing == FLOAT or weight.dim() != 3 or dim % 3:
        return None
    return _sharing(weight.matrix.pick(index), weight)


def _squeeze(func: OpOverload, weight: PackedTensor, *dim: int) -> Tensor | None:
    left = func(torch.empty(weight.shape, device="meta"), *dim).shape
    return _select(func, weight, 0, 0) if weight.shape == (1, *left) else None


def _unbind(func: OpOverload, weight: PackedTensor, dim: int = 0) -> list[Tensor]:
    return [weight.select(dim, index) for index in range(weight.shape[dim])]


def _split(
    func: OpOverload, weight: PackedTensor, sizes: int | list[int], dim: int = 0
) -> list[Tensor]:
    pieces = func(torch.empty(weight.shape, device="meta"), sizes, dim)
    lengths = [piece.shape[dim] for piece in pieces]
    starts = accumulate(lengths, initial=0)
    return [weight.narrow(dim, *run) for run in zip(starts, lengths, strict=False)]


def _slice(
    func: OpOverload,
    weight: PackedTensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor | None:
    taken, axis = range(weight.shape[dim])[start:end:step], dim % weight.dim() - weight.dim()
    if weight.packing == FLOAT or not taken or step != 1:
        return None
    if axis == -3:
        return _sharing(weight.matrix.pick(slice(start, end)), weight)
    take = slicing.take_rows if axis == -2 else slicing.take_columns
    piece = take(weight.matrix.unprepared(), taken)
    return None if piece is None else weight.derive(piece, weight.dtype, Role.VIEW)


def _join(func: OpOverload, weights: list[PackedTensor], dim: int = 0) -> Tensor | None:
    """`cat` and `stack`."""
    first, is_cat = weights[0], func.name() == "aten::cat"
    if is_cat and len(weights) == 1:
        return first.clone()
    matrices = [weight.matrix.unprepared() for weight in weights if has_codes(weight)]
    if len(matrices) < len(weights) or len({(w.dtype, w.dim()) for w in weights}) > 1:
        return None
    if is_cat:
        joined = slicing.join(matrices, dim % first.dim() - first.dim())
    else:
        joined = None if dim % 3 else slicing.try_stack(matrices)
    return None if joined is None else first.derive(joined, first.dtype, Role.COPY)


_OPERATORS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("aten::detach", "aten::alias"), _alias),
    **dict.fromkeys(("aten::clone", "aten::_to_copy"), _copy),
    **dict.fromkeys(("aten::squeeze", "aten::squeeze.dim"), _squeeze),
    **dict.fromkeys(("aten::split.Tensor", "aten::split_with_sizes"), _split),
    **dict.fromkeys(("aten::cat", "aten::stack"), _join),
    "aten::copy_": _copy_into,
    "aten::embedding": _rows,
    "aten::select.int": _select,
    "aten::slice.Tensor": _slice,
    "aten::unbind.int": _unbind,
    "c10d::broadcast_": _broadcast,
}


def _on_floats(func: OpOverload, args: Args, kwargs: Kwargs, first: Tensor | None) -> object:
    written = written_by(func, args, kwargs)
    for tensor in written:
        writable(tensor)
    args, kwargs = tree_map_only(PackedTensor, lambda w: w.dequantize(), (args, kwargs))
    result = func(*args, **kwargs)
    return first if written and written[0] is first and isinstance(result, Tensor) else result


def writable(tensor: Tensor) -> Tensor:
    """The plain tensor that a write goes to. A clone becomes float, and any other weight raises."""
    if not isinstance(tensor, PackedTensor):
        return tensor
    if tensor.role is not Role.COPY:
        raise refusal()
    tensor.packed, tensor.packing = tensor.dequantize(), FLOAT
    return tensor.packed


def _sharing(matrix: PackedMatrix, base: PackedTensor) -> PackedTensor:
    """A view that shares the codes of `base`, so a write must not turn it alone into floats."""
    return base.derive(matrix, base.dtype, Role.VIEW if base.role is Role.VIEW else Role.WEIGHT)


def _float_view(values: Tensor, base: PackedTensor) -> PackedTensor:
    return base.derive(PackedMatrix([values], FLOAT, base.code_layout), values.dtype, Role.VIEW)
