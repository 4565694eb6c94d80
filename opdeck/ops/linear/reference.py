"""The quantized products in plain torch.

The input is rounded to int8 too, with a step for each block of 32 values, so that kernels can use
integer dot products. That rounding is part of the operator, and the same on every device.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck.op_builder.checks import refusal
from opdeck.ops.quantizer import reference as quantizer

from ._layout import BLOCK, Layout, from_tiles

# The most weights that are in float form at once.
_CHUNK = 1 << 22


def quantized_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *layout: int) -> Tensor:
    return product(x, partial(weight_rows, weight), bias, Layout(*layout), quantizer.fake_quantize)


def product(
    x: Tensor, rows: Callable[..., Tensor], bias: Tensor | None, layout: Layout, rounding: Any
) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    rounded = layout.from_groups(rounding(layout.to_groups(x.to(dtype)), None, 8, BLOCK, True))
    every = torch.arange(layout.out_features, device=x.device)
    chunks = every.split(max(1, _CHUNK // layout.in_features))
    y = torch.cat([F.linear(rounded, rows(chunk, dtype, *layout)) for chunk in chunks], -1)
    return (y if bias is None else y + bias).to(x.dtype)


def quantized_linears(
    x: Tensor, weights: list[Tensor], biases: list[Any], out_features: list[int], *format: int
) -> Tensor:
    layers = zip(weights, biases or [None] * len(weights), out_features, strict=True)
    return torch.cat([quantized_linear(x, *layer, *format) for layer in layers], -1)


def weight_rows(weight: Tensor, indices: Tensor, dtype: torch.dtype, *format: int) -> Tensor:
    layout = Layout(*format)
    codes, scale, offset = from_tiles(weight, layout, checked_rows(indices, layout.out_features))
    values = quantizer.to_values(codes.float(), scale, offset, layout.group_size, dtype)
    return values.reshape(*indices.shape, layout.in_features)


def checked_rows(indices: Tensor, count: int) -> Tensor:
    """The indices in a row. Unlike indexing, this refuses a negative one."""
    flat = indices.flatten()
    try:
        return torch.arange(count, device=flat.device).index_select(0, flat)
    except IndexError:  # only the host raises it, so looking for the cause waits for nothing
        at = int(((flat < 0) | (flat >= count)).nonzero()[0])
        where = f"index {int(flat[at])} at position {at}"
        raise refusal(f"{where} is out of range for {count} rows") from None
