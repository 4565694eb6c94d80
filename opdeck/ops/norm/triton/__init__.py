"""The norm operators on a GPU: outputs and tile sizes around the Triton programs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opdeck.op_builder import Sample
from opdeck.op_builder.gpu.launch_plans import allocate, planned
from opdeck.ops._common.triton import (
    as_rows,
    contiguous,
    divide_up,
    launch,
    power_of_two,
    processor_count,
    warps_for,
)
from opdeck.ops.norm import reference
from opdeck.ops.norm.reference import BIAS_GRAD, INPUT_GRAD, WEIGHT_GRAD

from . import programs

_TILE = 2048  # narrow rows share a program, up to this many values
_BLOCK = 4096  # of a row too wide for the registers
_WIDEST_FORWARD = 16384
_WIDEST_UNALIGNED = 8192  # such a row passes through shared memory, on AMD all at once
_WIDEST_BACKWARD = 8192
_WARPS_A_PROCESSOR = 16  # what its registers hold of the backward program


@planned
def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool) -> Tensor:
    return _forward(x, None, weight, bias, eps, rms, statistics=False)[0]


@planned
def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, ...]:
    return _forward(x, residual, weight, bias, eps, rms, statistics=False)[:2]


@planned
def norm_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, ...]:
    y, _, mean, rstd = _forward(x, None, weight, bias, eps, rms, statistics=True)
    return y, mean, rstd


@planned
def add_norm_forward(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, ...]:
    return _forward(x, residual, weight, bias, eps, rms, statistics=True)


def _forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    statistics: bool,
) -> tuple[Any, ...]:
    """The normalised values, the sum, the mean and the reciprocal deviation; None if not wanted."""
    device, shape = x.device, x.shape
    if x.numel() == 0:
        return reference.add_norm_forward(x, x, weight, bias, eps, rms)

    total = None if residual is None else allocate(x, shape)
    mean, rstd = (allocate(x, shape[:-1], torch.float32) if statistics else None for _ in range(2))
    outputs = (allocate(x, shape), total, mean, rstd)
    args = ((*as_rows(x), *as_rows(residual), contiguous(weight), contiguous(bias)), outputs)
    width = shape[-1]
    rows = x.numel() // width
    if width <= (_WIDEST_UNALIGNED if width % 16 else _WIDEST_FORWARD):
        height, block, warps = _tile(width)
        sizes = (rows, width, float(eps), bool(rms), height, block)
        launch(programs.forward, device, divide_up(rows, height), *args, *sizes, num_warps=warps)
    else:
        row = (width, float(eps), bool(rms), _BLOCK)
        launch(programs.forward_wide, device, rows, *args, *row, num_warps=warps_for(_BLOCK))
    return outputs


@planned
def norm_backward(
    grad: Tensor,
    grad_sum: Tensor | None,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    wanted: int,
    rms: bool,
) -> tuple[Tensor, ...]:
    device, shape = x.device, x.shape
    if x.numel() == 0:
        return reference.norm_backward(grad, grad_sum, x, mean, rstd, weight, wanted, rms)

    width = shape[-1]
    rows = x.numel() // width
    height, block, warps = _tile(width if width <= _WIDEST_BACKWARD else _BLOCK)
    blocks, parts = divide_up(width, block), divide_up(rows, height)
    if wanted & (WEIGHT_GRAD | BIAS_GRAD):  # few programs, since each writes a row of sums
        parts = min(parts, divide_up(processor_count(device) * _WARPS_A_PROCESSOR, warps * blocks))

    saved = (*as_rows(grad), *as_rows(x), mean.contiguous(), rstd.contiguous(), contiguous(weight))
    grad_x = x.new_empty(shape) if wanted & INPUT_GRAD else None
    means = None
    if grad_x is not None and blocks > 1:
        means = mean.new_empty(rows, 2)
        launch(programs.backward_means, device, rows, saved, means, width, block, num_warps=warps)
    sums = [mean.new_empty(parts, width) if wanted & b else None for b in (WEIGHT_GRAD, BIAS_GRAD)]
    args = (saved, *as_rows(grad_sum), means, grad_x, *sums)
    sizes = (rows, width, parts, bool(rms), height, block)
    launch(programs.backward, device, parts * blocks, *args, *sizes, num_warps=warps)
    totals = (mean.new_empty(0) if part is None else part.sum(0) for part in sums)
    return x.new_empty(0) if grad_x is None else grad_x, *totals


def _tile(width: int) -> tuple[int, int, int]:
    """A program's rows, columns and warps."""
    block = power_of_two(width)
    height = max(_TILE // block, 1)
    return height, block, warps_for(height * block)


def typical_calls() -> Iterator[Sample]:
    every_gradient = INPUT_GRAD | WEIGHT_GRAD | BIAS_GRAD
    for name, dtype, width, rms in (
        ("layer fp32", torch.float32, 768, False),
        ("rms bf16", torch.bfloat16, 4096, True),
        ("layer fp16", torch.float16, _WIDEST_BACKWARD, False),
        ("layer bf16", torch.bfloat16, 4 * _WIDEST_FORWARD, False),
    ):
        x, statistic = torch.empty(512, width, dtype=dtype), torch.empty(512)
        label, parameters = f"{name} {width}", (x[0], None if rms else x[0], 1e-5, rms)
        if width <= 4096:
            yield Sample("norm", (x, *parameters), label)
        yield Sample("add_norm_forward", (x, x, *parameters), f"add {label}")
        args = (x, x, x, statistic, statistic, x[0], every_gradient, rms)
        yield Sample("norm_backward", args, label)
