"""Dequantizes the weight for the vendor's matrix product, which is at its best with many rows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opdeck.op_builder.gpu.launch_plans import allocate, call_torch

from .inputs import assert_in_range

# `read(y, count, first, indices, in_range)` fills so many of y's rows with a weight's: those with
# these indices, or else those from `first` on, which is a multiple of `READ_ROWS`.
Reader = Callable[[Tensor, int, int, Tensor | None, Tensor | None], None]

READ_ROWS = 32
_MAX_WEIGHTS = 2**25  # that are in float form at once


def linears(
    x: Tensor, readers: list[Reader], biases: Sequence[Tensor | None], sizes: list[int]
) -> Tensor:
    """For a 16-bit x, which the operator takes as it is."""
    width, column = x.shape[-1], 0
    step = max(_MAX_WEIGHTS // width // READ_ROWS, 1) * READ_ROWS
    y = allocate(x, (*x.shape[:-1], sum(sizes)))
    floats = allocate(x, (min(step, max(sizes)), width))
    for read, bias, rows in zip(readers, biases or [None] * len(sizes), sizes, strict=True):
        for first in range(0, rows, step):
            count = min(step, rows - first)
            read(floats, count, first, None, None)
            call_torch(_multiply_into, y, column + first, x, floats, count, bias, first)
        column += rows
    return y


def _multiply_into(
    y: Tensor, column: int, x: Tensor, floats: Tensor, count: int, bias: Tensor | None, first: int
) -> None:
    part = y.view(-1, y.shape[-1]).narrow(1, column, count)
    factors = (x.reshape(-1, x.shape[-1]), floats[:count].T)
    if bias is None:
        torch.mm(*factors, out=part)
    else:
        torch.addmm(bias.narrow(0, first, count).to(x.dtype), *factors, out=part)


def in_fp16(x: Tensor, readers: list[Reader], biases: list[Tensor], sizes: list[int]) -> Tensor:
    """`linears` for a card whose tensor cores take no bf16. Each row is scaled to fit."""
    if x.dtype is torch.float16:
        return linears(x, readers, biases, sizes)
    units = call_torch(_largest_in_rows, x)
    y = linears(call_torch(_scaled_down, x, units), readers, [], sizes)
    return call_torch(_scaled_up, y, units, biases)


def _largest_in_rows(x: Tensor) -> Tensor:
    return x.abs().amax(-1, keepdim=True).float().clamp_(min=torch.finfo(x.dtype).tiny)


def _scaled_down(x: Tensor, units: Tensor) -> Tensor:
    return torch.div(x, units, out=x.new_empty(x.shape, dtype=torch.float16))


def _scaled_up(y: Tensor, units: Tensor, biases: Sequence[Tensor]) -> Tensor:
    result = torch.empty_like(y, dtype=torch.bfloat16)
    if biases:
        return torch.addcmul(torch.cat(list(biases)), y, units, out=result)
    return torch.mul(y, units, out=result)


def chosen_rows(read: Reader, indices: Tensor, dtype: torch.dtype, rows: int, width: int) -> Tensor:
    y = indices.new_empty(*indices.shape, width, dtype=dtype)
    if count := indices.numel():
        in_range = indices.new_ones((), dtype=torch.int32)
        read(y, count, 0, indices.contiguous(), in_range)
        assert_in_range(in_range, rows)
    return y
