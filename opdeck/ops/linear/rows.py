"""Rows: the quantizer's own bytes, beside `[rows, groups, 1 or 2]` scales and offsets.

They hold every scheme, and need no kernel of ours.

A matrix is "prepared" when it moves to such a device, so that a product needs no launches to
convert it. It is then `codes`, that `grid`, and `numbers`, which are the grid cast to the inputs'
dtype. For one of torch's packed products, `codes` and `numbers` are as packed_products.py
describes. Otherwise the codes are the rows' own, and `numbers` has the grid's shape. Only products
read the numbers, since they are rounded. The codes and the grid lose nothing.

A packed product takes up to 32 input rows: in one call for int4 and for int8 with a scale for each
row, and in three for grouped int8. Otherwise the weight is dequantized for torch's dense product,
64M values at a time.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.devices import is_eager
from opdeck.ops.quantizer import operators as quantizer_operators
from opdeck.ops.quantizer import reference as quantizer_reference

from . import reference
from .packings import packed_products
from .packings.layout import Codes, Layout
from .packings.packed_products import Form
from .routing import checked_rows

# The most weights that a device has in float form at once. Each piece costs it several calls.
MOST_UNPACKED = 1 << 26
# Most packed products read the weight anew for each input row. Past so many, unpacking costs less.
_MAX_PACKED_ROWS = 32


def pack(codes: Codes, layout: Layout) -> tuple[Tensor, ...]:
    return quantizer_reference.pack(codes.values, layout.bits), codes.grid


def unpack(weight: Tensor, grid: Tensor, layout: Layout) -> Codes:
    scheme = (layout.bits, layout.in_features, grid.shape[-1] == 1)
    return Codes.on_grid(quantizer_reference.unpack(weight, *scheme), grid)


def read(weight: Tensor, grid: Tensor, indices: Tensor, dtype: torch.dtype, *layout: int) -> Tensor:
    return _read(weight.__getitem__, grid, indices, dtype, Layout(*layout))


def _read(
    bytes_of: Callable[[Tensor], Tensor],
    grid: Tensor,
    indices: Tensor,
    dtype: torch.dtype,
    layout: Layout,
) -> Tensor:
    """The exact values of some rows, given a function from row numbers to their bytes."""
    count, width, bits, group_size = layout
    rows, is_bad = checked_rows(indices, count)
    scale, *offset = grid[rows].float().masked_fill(is_bad[:, None, None], torch.nan).unbind(-1)
    parts = (bytes_of(rows), scale, offset[0] if offset else None)
    values = quantizer_operators.dequantize(*parts, bits, group_size, width, not offset, dtype)
    return values.view(*indices.shape, width)


def linear(x: Tensor, weight: Tensor, grid: Tensor, bias: Tensor | None, *layout: int) -> Tensor:
    """The CPU rounds `x` as its kernels do, so that its results do not depend on the packing."""
    if not x.is_cpu:
        return unpacking_linear(x, weight, grid.detach(), bias, Layout(*layout), to_floats)
    rows, rounding = partial(read, weight, grid.detach()), quantizer_operators.fake_quantize
    return reference.product(x, rows, bias, Layout(*layout), rounding)


def unpacking_linear(
    x: Tensor,
    weight: Tensor,
    grid: Tensor,
    bias: Tensor | None,
    layout: Layout,
    floats: Callable[..., Tensor],
) -> Tensor:
    """By the device's dense product, in the dtype of `x`. `floats` is like `to_floats`."""
    step, pieces = max(MOST_UNPACKED // layout.in_features, 1), []
    for first in range(0, layout.out_features, step):
        rows = slice(first, first + step)
        added = None if bias is None else bias[rows].to(x.dtype)
        pieces.append(F.linear(x, floats(weight[rows], grid[rows], x.dtype, layout), added))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)


def to_floats(weight: Tensor, grid: Tensor, dtype: torch.dtype, layout: Layout) -> Tensor:
    """All values of a matrix or a stack, to within `dtype`'s rounding, in as few calls as can be.

    `weight` has the bytes of rows, or else int8 codes.
    """
    _, width, bits, _ = layout
    is_signed = grid.shape[-1] == 1
    if bits == 8 and is_signed:
        codes = signed(weight)
    elif bits == 4 and not is_signed:
        codes = packed_products.nibbles_of(weight)[..., :width]
    else:
        codes = quantizer_reference.unpack(weight, bits, width, is_signed)
    return on_grid(codes, grid, dtype, layout)


def signed(octets: Tensor) -> Tensor:
    return octets.view(torch.int8) if is_eager(octets.device.type) else octets.to(torch.int8)


def on_grid(codes: Tensor, grid: Tensor, dtype: torch.dtype, layout: Layout) -> Tensor:
    (_, width, _, group_size), is_signed = layout, grid.shape[-1] == 1
    if padding := -width % group_size:
        codes = F.pad(codes, (0, padding))
    codes, grid = codes.unflatten(-1, (-1, group_size)), grid.to(dtype)
    values = codes * grid if is_signed else torch.addcmul(grid[..., 1:], codes, grid[..., :1])
    return values.flatten(-2)[..., :width]


# Prepared rows.


def prepare(
    weight: Tensor, grid: Tensor, form: Form | None, dtype: torch.dtype, layout: Layout
) -> tuple[Tensor, Tensor, Tensor]:
    """From rows of symmetric int8, or of int4 with offsets, in whole groups.

    It shares no memory with them, since a write to those would leave the numbers behind.
    """
    if form is None:
        codes = weight.to(torch.int8) if layout.bits == 8 else weight
        numbers = grid.to(dtype, copy=True)
    else:
        codes, numbers = packed_products.pack(weight, grid, form, dtype, layout)
    return codes.clone() if codes is weight else codes, grid.clone(), numbers


def has_product(grid: Tensor, numbers: Tensor) -> bool:
    return numbers.dim() != grid.dim()


def grid_for(dtype: torch.dtype, grid: Tensor, numbers: Tensor) -> Tensor:
    """To unpack with. The numbers spare a cast, where they are the grid in that dtype."""
    return numbers if numbers.dtype is dtype and not has_product(grid, numbers) else grid


def read_prepared(
    codes: Tensor, grid: Tensor, indices: Tensor, dtype: torch.dtype, *format: int
) -> Tensor:
    layout = Layout(*format)
    bytes_of = partial(packed_products.bytes_of, codes, layout)
    return _read(bytes_of, grid, indices, dtype, layout)


def prepared_linear(
    x: Tensor, codes: Tensor, grid: Tensor, numbers: Tensor, bias: Tensor | None, *format: int
) -> Tensor:
    layout = Layout(*format)
    form_for = partial(packed_products.form_for, layout)
    if has_product(grid, numbers) and suits_product(x, codes, numbers, layout, form_for):
        return by_product(x, codes, numbers, bias, layout)
    return unpacking_prepared_linear(x, codes, grid, numbers, bias, *layout).contiguous()


def by_product(
    x: Tensor, codes: Tensor, numbers: Tensor, bias: Tensor | None, layout: Layout
) -> Tensor:
    inputs = x.reshape(-1, layout.in_features)
    y = packed_products.multiply(inputs, codes, numbers.to(x.dtype), layout)
    y = y[:, : layout.out_features].contiguous()
    return (y if bias is None else y.add_(bias)).view(*x.shape[:-1], layout.out_features)


def unpacking_prepared_linear(
    x: Tensor, codes: Tensor, grid: Tensor, numbers: Tensor, bias: Tensor | None, *format: int
) -> Tensor:
    layout = Layout(*format)
    weight, grid = packed_products.unpacked_bytes(codes, layout), grid_for(x.dtype, grid, numbers)
    return unpacking_linear(x, weight, grid.detach(), bias, layout, to_floats)


def suits_product(
    x: Tensor,
    codes: Tensor,
    numbers: Tensor,
    layout: Layout,
    form_for: Callable[[torch.device, torch.dtype], Form | None],
) -> bool:
    if not 0 < x.numel() <= _MAX_PACKED_ROWS * layout.in_features:
        return False
    if x.dtype is numbers.dtype:
        return True
    if numbers.dtype is not torch.float32:  # they would be rounded twice
        return False
    return form_for(x.device, x.dtype) is packed_products.form_of(codes)
