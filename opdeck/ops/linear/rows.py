"""Rows: the quantizer's own bytes, beside `[rows, groups, 1 or 2]` scales and offsets.

They hold every scheme, and torch's packed matrix products read them as they are.
"""

from functools import partial

import torch
from torch import Tensor

from opdeck._utils.tensors import HALF_TYPES
from opdeck.ops.quantizer import operators as quantizer_operators
from opdeck.ops.quantizer import reference as quantizer_reference

from . import packed_products, reference
from .layout import Codes, Layout
from .routing import checked_rows


def pack(codes: Codes, layout: Layout) -> tuple[Tensor, ...]:
    return quantizer_reference.pack(codes.values, layout.bits), codes.grid


def unpack(weight: Tensor, grid: Tensor, layout: Layout) -> Codes:
    scheme = (layout.bits, layout.in_features, grid.shape[-1] == 1)
    return Codes.on_grid(quantizer_reference.unpack(weight, *scheme), grid)


def read(weight: Tensor, grid: Tensor, indices: Tensor, dtype: torch.dtype, *layout: int) -> Tensor:
    count, width, bits, group_size = layout
    rows, is_bad = checked_rows(indices, count)
    scale, *offset = grid[rows].float().masked_fill(is_bad[:, None, None], torch.nan).unbind(-1)
    parts = (weight[rows], scale, offset[0] if offset else None)
    values = quantizer_operators.dequantize(*parts, bits, group_size, width, not offset, dtype)
    return values.view(*indices.shape, width)


def unpacking_linear(
    x: Tensor, weight: Tensor, grid: Tensor, bias: Tensor | None, *layout: int
) -> Tensor:
    rows, rounding = partial(read, weight, grid.detach()), quantizer_operators.fake_quantize
    return reference.product(x, rows, bias, Layout(*layout), rounding)


def linear(x: Tensor, weight: Tensor, grid: Tensor, bias: Tensor | None, *format: int) -> Tensor:
    """By torch's packed product, where the device has one for this scheme."""
    layout = Layout(*format)
    if not (product := packed_products.product_for(x, grid, layout)):
        return unpacking_linear(x, weight, grid, bias, *layout).contiguous()
    rounding = quantizer_operators.fake_quantize
    inputs = x if x.dtype in HALF_TYPES else reference.rounded(x, layout, rounding)
    inputs = inputs.reshape(-1, layout.in_features).contiguous()
    whole = layout.out_features - layout.out_features % packed_products.MULTIPLE
    y = product(inputs, weight[:whole].contiguous(), grid[:whole], layout)
    if rest := layout.out_features - whole:
        last = unpacking_linear(x, weight[whole:], grid[whole:], None, rest, *layout[1:])
        y = torch.cat([y, last.reshape(-1, rest)], 1)
    return (y if bias is None else y.add_(bias)).view(*x.shape[:-1], layout.out_features)
