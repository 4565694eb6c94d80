"""The ways to store a quantized matrix, and which of them a device takes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdeck.op_builder import Operator, composite, target_for
from opdeck.ops import quantizer

from . import _layout, _operators, reference
from ._layout import Codes, Layout


class Packing(NamedTuple):
    """A matrix is stored as some tensors, its `parts`. Runs of 16 rows join along dimension 0."""

    holds: Callable[[Codes, Layout], bool]  # without loss; it looks at dtypes, not at values
    pack: Callable[[Codes, Layout], tuple[Tensor, ...]]
    unpack: Callable[..., Codes]  # (*parts, layout)
    linear: Callable[..., Tensor]  # (x, *parts, bias, *layout)
    rows: Callable[..., Tensor]  # (*parts, indices, dtype, *layout)


def packing_for(device: torch.device) -> str:
    """The backend's choice; or else tiles where a kernel reads them, and rows where none does."""
    if device.type == "meta":
        return "tiles"
    target = target_for(device.type)
    has_kernel = {"cpp", "triton"} & {*target.technologies} or "linear" in target.kernels
    name = target.weight_packing or ("tiles" if has_kernel else "rows")
    if name not in PACKINGS:
        raise ValueError(f"{target.name}'s weight_packing is {name!r}, not one of {[*PACKINGS]}")
    return name


def pack(codes: Codes, layout: Layout, device: torch.device) -> tuple[tuple[Tensor, ...], str]:
    """The codes on `device`, in its own packing if that holds them."""
    codes = Codes(*(part if part is None else part.to(device) for part in codes))  # type: ignore[arg-type]
    name = name if PACKINGS[name := packing_for(device)].holds(codes, layout) else "rows"
    return PACKINGS[name].pack(codes, layout), name


# Rows are the quantizer's own bytes, beside `[rows, groups, 1 or 2]` scales and offsets. They need
# no cast of bits, which a lazy device lacks.


def _pack_rows(codes: Codes, layout: Layout) -> tuple[Tensor, ...]:
    grid = torch.stack([part for part in codes[1:] if part is not None], -1)
    return quantizer.reference.pack(codes.values, layout.bits), grid


def _unpack_rows(weight: Tensor, grid: Tensor, layout: Layout) -> Codes:
    symmetric = grid.shape[-1] == 1
    values = quantizer.reference.unpack(weight, layout.bits, layout.in_features, symmetric)
    offset = None if symmetric else grid[..., 1]
    return Codes(values.to(torch.int8 if symmetric else torch.uint8), grid[..., 0], offset)


def _read_rows(weight: Tensor, grid: Tensor, indices: Tensor, dtype: Any, *layout: int) -> Tensor:
    count, width, bits, group_size = layout
    rows = reference.checked_rows(indices, count)
    scale, *offset = grid[rows].float().unbind(-1)
    parts = (weight[rows], scale, offset[0] if offset else None)
    values = quantizer.operators.dequantize(*parts, bits, group_size, width, not offset, dtype)
    return values.view(*indices.shape, width)


def _multiply_rows(x: Tensor, weight: Tensor, grid: Tensor, bias: Any, *layout: int) -> Tensor:
    rows, rounding = partial(_read_rows, weight, grid), quantizer.operators.fake_quantize
    return reference.product(x, rows, bias, Layout(*layout), rounding)


def _row_gradients(call: Any, grad: Tensor) -> dict[str, Tensor]:
    def transposed(grad: Tensor, weight: Tensor, *layout: int) -> Tensor:
        rows = partial(_read_rows, weight, call.grid)
        return reference.transposed_product(grad, rows, Layout(*layout))

    return _operators.gradients(call, grad, transposed)


_linear_on_rows = Operator(
    "linear_on_rows(Tensor x, Tensor weight, Tensor grid, Tensor? bias,"
    f" {_operators.LAYOUT}) -> Tensor",
    outputs=lambda x, *rest: _operators.product_of(x, *rest[3:5]),
    reference=_multiply_rows,
    saves=("weight", "grid"),
    backward=_row_gradients,
    autocast=_operators.quantized_linear.autocast,
)


def _multiply_reordered(x: Tensor, weight: Tensor, order: Tensor, bias: Any, *layout: int) -> Any:
    _operators.product_of(x, *layout[:2])
    return _operators.quantized_linear(x.index_select(-1, order), weight, bias, *layout)


def _read_reordered(weight: Tensor, order: Tensor, *rest: Any) -> Tensor:
    return _operators.weight_rows(weight, *rest).index_select(-1, order.argsort())


# Tiles whose column i is the matrix's column `order[i]`, for groups that are not runs of columns
# (GPTQ's act-order). No device chooses it, and its codes are in the tiles' order.
REORDERED = Packing(
    _layout.fits_tiles,
    lambda codes, layout: (_layout.to_tiles(codes, layout),),
    lambda weight, order, layout: _layout.from_tiles(weight, layout),
    _multiply_reordered,
    _read_reordered,
)

PACKINGS = {
    "tiles": Packing(
        _layout.fits_tiles,
        lambda codes, layout: (_layout.to_tiles(codes, layout),),
        _layout.from_tiles,
        _operators.quantized_linear,
        _operators.weight_rows,
    ),
    "rows": Packing(
        lambda codes, layout: True, _pack_rows, _unpack_rows, composite(_linear_on_rows), _read_rows
    ),
}
