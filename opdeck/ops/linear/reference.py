"""The quantized products in plain torch.

The input is rounded to int8 too, with a step for each block of 32 values, so that kernels can use
integer dot products. That rounding is part of the operator. Only those on planes and the
`compact_device` ones take a 16-bit input as it is, since tensor cores multiply it so.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.tensors import HALF_TYPES
from opdeck.ops.quantizer import reference as quantizer

from .packings.compact import from_compact
from .packings.layout import BLOCK, Codes, Layout, from_tiles
from .packings.planes import from_planes
from .packings.schemes import NUMBERED
from .routing import checked_rows, in_blocks

Biases = Sequence[Tensor | None]
Rounding = Callable[..., Tensor]  # the quantizer's `fake_quantize`, or its reference

# The most weights that are in float form at once.
_CHUNK = 1 << 22


def quantized_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *layout: int) -> Tensor:
    return product(x, partial(weight_rows, weight), bias, Layout(*layout), quantizer.fake_quantize)


def product(
    x: Tensor,
    rows: Callable[..., Tensor],
    bias: Tensor | None,
    layout: Layout,
    rounding: Rounding | None,
) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    inputs = rounded(x.to(dtype), layout, rounding) if rounding else x.to(dtype)
    chunks = _chunks(layout, x.device)
    y = torch.cat([F.linear(inputs, rows(chunk, dtype, *layout)) for chunk in chunks], -1)
    return (y if bias is None else y + bias).to(x.dtype)


def _chunks(layout: Layout, device: torch.device) -> list[Tensor]:
    """Runs of row numbers. They are slices, since XLA aborts on indices that `split` made."""
    every = torch.arange(layout.out_features, device=device)
    step = max(_CHUNK // layout.in_features, 1)
    return [every[first : first + step] for first in range(0, layout.out_features, step)]


def rounded(x: Tensor, layout: Layout, rounding: Rounding) -> Tensor:
    return layout.from_groups(rounding(layout.to_groups(x), None, 8, BLOCK, True))


def quantized_linears(
    x: Tensor, weights: list[Tensor], biases: Biases, out_features: list[int], *format: int
) -> Tensor:
    layers = zip(weights, biases or [None] * len(weights), out_features, strict=True)
    return torch.cat([quantized_linear(x, *layer, *format) for layer in layers], -1)


def transposed_linear(grad: Tensor, weight: Tensor, *layout: int) -> Tensor:
    return transposed_product(grad, partial(weight_rows, weight), Layout(*layout))


def transposed_product(grad: Tensor, rows: Callable[..., Tensor], layout: Layout) -> Tensor:
    dtype = torch.promote_types(grad.dtype, torch.float32)
    chunks = _chunks(layout, grad.device)
    pieces = zip(grad.split([len(chunk) for chunk in chunks], -1), chunks, strict=True)
    total: Any = sum(part.to(dtype) @ rows(chunk, dtype, *layout) for part, chunk in pieces)
    return total.to(grad.dtype)


def expert_linear(x: Tensor, weight: Tensor, choices: Tensor, *layout: int) -> Tensor:
    def product(rows: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
        return quantized_linear(rows, pick(weight), None, *layout)

    return in_blocks(x, choices, len(weight), layout[0], product)


def weight_rows(weight: Tensor, indices: Tensor, dtype: torch.dtype, *layout: int) -> Tensor:
    return read(partial(from_tiles, weight), indices, dtype, Layout(*layout))


def read(
    unpack: Callable[..., Codes], indices: Tensor, dtype: torch.dtype, layout: Layout
) -> Tensor:
    rows, is_bad = checked_rows(indices, layout.out_features)
    codes, scale, offset, _ = unpack(layout, rows)
    scale = scale.masked_fill(is_bad[:, None], torch.nan)
    values = quantizer.to_values(codes.float(), scale, offset, layout.group_size, dtype)
    return values.reshape(*indices.shape, layout.in_features)


def planar_linear(
    x: Tensor, weight: Tensor, grid: Tensor, bias: Tensor | None, *layout: int
) -> Tensor:
    rounding = None if x.dtype in HALF_TYPES else quantizer.fake_quantize
    rows = partial(planar_rows, weight, grid.detach())  # the weight is frozen
    return product(x, rows, bias, Layout(*layout), rounding)


def planar_linears(
    x: Tensor,
    weights: list[Tensor],
    grids: list[Tensor],
    biases: Biases,
    out_features: list[int],
    *format: int,
) -> Tensor:
    layers = zip(weights, grids, biases or [None] * len(weights), out_features, strict=True)
    return torch.cat([planar_linear(x, *layer, *format) for layer in layers], -1)


def planar_experts(
    x: Tensor, weight: Tensor, grid: Tensor, choices: Tensor, *layout: int
) -> Tensor:
    def product(rows: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
        return planar_linear(rows, pick(weight), pick(grid), None, *layout)

    return in_blocks(x, choices, len(weight), layout[0], product)


def planar_rows(
    weight: Tensor, grid: Tensor, indices: Tensor, dtype: torch.dtype, *layout: int
) -> Tensor:
    return read(partial(from_planes, weight, grid), indices, dtype, Layout(*layout))


# On compact tiles. `format` is a layout and then a scheme's two numbers.


def compact_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *format: int) -> Tensor:
    # The input's blocks do not start anew with each group, as they do for the other tiles.
    inputs = x.to(torch.promote_types(x.dtype, torch.float32))
    inputs = quantizer.fake_quantize(inputs, None, 8, BLOCK, True)
    rows = rows_in(compact_rows, weight, *format[4:])
    return product(inputs, rows, bias, Layout(*format[:4]), None).to(x.dtype)


def compact_device_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *format: int) -> Tensor:
    if x.dtype not in HALF_TYPES:
        return compact_linear(x, weight, bias, *format)
    return product(x, rows_in(compact_rows, weight, *format[4:]), bias, Layout(*format[:4]), None)


def _compact_linears(
    linear: Callable[..., Tensor],
    x: Tensor,
    weights: list[Tensor],
    biases: Biases,
    out_features: list[int],
    in_features: int,
    *formats: list[int],
) -> Tensor:
    layers = zip(weights, biases or [None] * len(weights), out_features, *formats, strict=True)
    results = [linear(x, *layer[:3], in_features, *layer[3:]) for layer in layers]
    return torch.cat(results, -1)


def compact_transposed(grad: Tensor, weight: Tensor, *format: int) -> Tensor:
    rows = rows_in(compact_rows, weight, *format[4:])
    return transposed_product(grad, rows, Layout(*format[:4]))


def _compact_experts(
    linear: Callable[..., Tensor], x: Tensor, weight: Tensor, choices: Tensor, *format: int
) -> Tensor:
    def product(rows: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
        return linear(rows, pick(weight), None, *format)

    return in_blocks(x, choices, len(weight), format[0], product)


compact_linears = partial(_compact_linears, compact_linear)
compact_experts = partial(_compact_experts, compact_linear)
compact_device_linears = partial(_compact_linears, compact_device_linear)
compact_device_experts = partial(_compact_experts, compact_device_linear)


def compact_rows(weight: Tensor, indices: Tensor, dtype: torch.dtype, *format: int) -> Tensor:
    unpack = partial(from_compact, weight, scheme=NUMBERED[format[4], format[5]])
    return read(unpack, indices, dtype, Layout(*format[:4]))


def rows_in(reader: Callable[..., Tensor], weight: Tensor, *scheme: int) -> Callable[..., Tensor]:
    """`compact_rows` of one weight, as a function of `(indices, dtype, *layout)`."""
    return lambda *args: reader(weight, *args, *scheme)
