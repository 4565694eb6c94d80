"""The norm operators on a GPU: outputs and tile sizes around the Triton programs.

A row that fits in registers is read once, and a wider one in several passes. Only `norm` is tuned:
three numbers of warps, against torch's own norm.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck.op_builder import Sample, Tuner
from opdeck.op_builder.contract.operator import Function
from opdeck.op_builder.gpu.launch_plans import allocate, call_torch, planned
from opdeck.ops._common.sampling import normal
from opdeck.ops._common.triton import (
    as_rows,
    contiguous,
    divide_up,
    launch,
    power_of_two,
    processor_count,
    size_class,
    warps_for,
)
from opdeck.ops.norm import operators, reference
from opdeck.ops.norm.reference import BIAS_GRAD, INPUT_GRAD, WEIGHT_GRAD

from . import programs

_TILE = 2048  # narrow rows share a program, up to this many values
_BLOCK = 4096  # of a row too wide for the registers
_WIDEST_FORWARD = 16384
_WIDEST_UNALIGNED = 8192  # such a row passes through shared memory, on AMD all at once
_WIDEST_BACKWARD = 8192
_WARPS_PER_PROCESSOR = 16  # what its registers hold of the backward program
_ROWS = (16, 256, 4096)  # the classes that are tuned
# In elements. Smaller calls are bound by the launch, and larger ones are tuned at this size.
_SMALLEST_TUNED, _LARGEST_EXAMPLE = 2**18, 2**24


class Shapes(NamedTuple):
    """A class of calls of `norm`, which is the operator that torch also has in one kernel."""

    dtype: torch.dtype
    rms: bool
    parameter_types: tuple[torch.dtype | None, ...]  # the weight's and the bias's
    width: int
    rows: int

    def __str__(self) -> str:
        return f"{self.dtype}, {'rms' if self.rms else 'layer'}, {self.rows} x {self.width}"


@planned
def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool) -> Tensor:
    width = x.shape[-1]
    if x.numel() < _SMALLEST_TUNED or width > _LARGEST_EXAMPLE:
        return _norm(None, x, weight, bias, eps, rms)
    rows = min(size_class(x.numel() // width, _ROWS), _LARGEST_EXAMPLE // width)
    types = tuple(None if tensor is None else tensor.dtype for tensor in (weight, bias))
    normalize = tuner.choose(Shapes(x.dtype, rms, types, width, rows), x.device)
    return normalize(x, weight, bias, eps, rms)


def _norm(
    warps: int | None, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> Tensor:
    return _forward(x, None, weight, bias, eps, rms, statistics=False, warps=warps)[0]


def _torch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> Tensor:
    shape = x.shape[-1:]
    y = F.rms_norm(x, shape, weight, eps) if rms else F.layer_norm(x, shape, weight, bias, eps)
    return y.contiguous()


def _configurations(shapes: Shapes) -> dict[str, Function]:
    usual = _forward_tile(shapes.width)[2]
    counts = (warps for warps in (usual, usual // 2, usual * 2) if 1 <= warps <= 16)
    found: dict[str, Function] = {f"{warps} warps": partial(_norm, warps) for warps in counts}
    # torch's kernels take one dtype, and its RMS norm has no bias.
    has_bias = shapes.parameter_types[1] is not None
    if {shapes.dtype, None}.issuperset(shapes.parameter_types) and not (shapes.rms and has_bias):
        found["torch"] = partial(call_torch, _torch_norm)
    return found


def _example(shapes: Shapes, generator: torch.Generator) -> tuple[Any, ...]:
    x = 1 + normal(generator, shapes.rows, shapes.width, dtype=shapes.dtype)
    parameters = (
        None if dtype is None else normal(generator, shapes.width, dtype=dtype)
        for dtype in shapes.parameter_types
    )
    return x, *parameters, 1e-5, shapes.rms


tuner = Tuner(operators.norm, _configurations, _example)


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
    warps: int | None = None,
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
    height, block, usual_warps = _forward_tile(width)
    warps = warps or usual_warps
    if width <= block:
        sizes = (rows, width, float(eps), bool(rms), height, block)
        launch(programs.forward, device, divide_up(rows, height), *args, *sizes, num_warps=warps)
    else:
        row = (width, float(eps), bool(rms), block)
        launch(programs.forward_wide, device, rows, *args, *row, num_warps=warps)
    return outputs


@planned
def gated_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float,
    group_size: int,
    gate_first: bool,
    sigmoid: bool,
) -> Tensor:
    y, items = allocate(x, x.shape), x.numel() // group_size
    height, block, warps = _tile(min(group_size, _BLOCK))
    args = ((*as_rows(x), *as_rows(gate)), contiguous(weight), y, items, x.shape[-1] // group_size)
    options = (group_size, float(eps), bool(gate_first), bool(sigmoid), height, block)
    launch(programs.gated, x.device, divide_up(items, height), *args, *options, num_warps=warps)
    return y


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
        parts = min(
            parts, divide_up(processor_count(device) * _WARPS_PER_PROCESSOR, warps * blocks)
        )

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


def _forward_tile(width: int) -> tuple[int, int, int]:
    fits = width <= (_WIDEST_UNALIGNED if width % 16 else _WIDEST_FORWARD)
    return _tile(width if fits else _BLOCK)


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
            yield Sample("gated_norm", (x, x, x[0], 1e-5, 128, rms, False), label)
        yield Sample("add_norm_forward", (x, x, *parameters), f"add {label}")
        args = (x, x, x, statistic, statistic, x[0], every_gradient, rms)
        yield Sample("norm_backward", args, label)
