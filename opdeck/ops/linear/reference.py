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


def transposed_linear(grad: Tensor, weight: Tensor, *layout: int) -> Tensor:
    return transposed_product(grad, partial(weight_rows, weight), Layout(*layout))


def transposed_product(grad: Tensor, rows: Callable[..., Tensor], layout: Layout) -> Tensor:
    dtype = torch.promote_types(grad.dtype, torch.float32)
    every = torch.arange(layout.out_features, device=grad.device)
    step = max(1, _CHUNK // layout.in_features)
    pieces = zip(grad.split(step, -1), every.split(step), strict=True)
    total: Any = sum(part.to(dtype) @ rows(chunk, dtype, *layout) for part, chunk in pieces)
    return total.to(grad.dtype)


def expert_linear(x: Tensor, weight: Tensor, choices: Tensor, *layout: int) -> Tensor:
    def product(rows: Tensor, expert: int) -> Tensor:
        return quantized_linear(rows, weight[expert], None, *layout)

    return by_experts(x, choices, len(weight), layout[0], product)


def by_experts(x: Tensor, choices: Tensor, experts: int, width: int, product: Any) -> Tensor:
    """Calls `product(rows, expert)` once for each chosen expert. It reads the choices."""
    flat = checked_rows(choices, experts)
    if not len(flat):
        return x.new_empty(*choices.shape, width)
    order = flat.argsort(stable=True)
    rows = x.flatten(0, 1)[order // (choices.shape[1] // x.shape[1])]
    runs = enumerate(rows.split(flat.cpu().bincount(minlength=experts).tolist()))
    y = torch.cat([product(run, expert) for expert, run in runs if len(run)])
    return y[order.argsort()].view(*choices.shape, width)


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
