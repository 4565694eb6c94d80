"""The product on planes by the vendor's own matrix product, which is at its best with many rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opdeck.op_builder.gpu.launch_plans import allocate, call_torch
from opdeck.ops._common.triton import divide_up, launch
from opdeck.ops.linear import planes
from opdeck.ops.linear.layout import Layout

from . import planar_programs as programs
from .inputs import aligned

_MOST_WEIGHTS = 2**25  # that are in float form at once
_READ_ROWS = 32


def planar_linears(
    x: Tensor,
    weights: list[Tensor],
    grids: list[Tensor],
    biases: Sequence[Tensor | None],
    sizes: list[int],
    *format: int,
) -> Tensor:
    """For a 16-bit x, which the operator takes as it is."""
    width, column = format[0], 0
    step = max(_MOST_WEIGHTS // width // _READ_ROWS, 1) * _READ_ROWS
    y, floats = (
        allocate(x, (*x.shape[:-1], sum(sizes))),
        allocate(x, (min(step, max(sizes)), width)),
    )
    for weight, grid, bias, rows in zip(
        weights, grids, biases or [None] * len(sizes), sizes, strict=True
    ):
        for first in range(0, rows, step):
            count = min(step, rows - first)
            read_rows(weight, grid, Layout(rows, *format), floats, count, first=first)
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


def in_fp16(
    x: Tensor,
    weights: list[Tensor],
    grids: list[Tensor],
    biases: list[Tensor],
    sizes: list[int],
    *format: int,
) -> Tensor:
    """`planar_linears` for a card whose tensor cores take no bf16. Each row is scaled to fit."""
    if x.dtype is torch.float16:
        return planar_linears(x, weights, grids, biases, sizes, *format)
    units = call_torch(_largest_in_rows, x)
    y = planar_linears(call_torch(_scaled_down, x, units), weights, grids, [], sizes, *format)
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


def read_rows(
    weight: Tensor,
    grid: Tensor,
    layout: Layout,
    y: Tensor,
    count: int,
    *,
    first: int = 0,
    indices: Tensor | None = None,
    in_range: Tensor | None = None,
) -> None:
    """Fills so many of y's rows: those from `first` on, or those with these `indices`."""
    (rows, width, bits, _), runs = layout, planes.runs_of(layout)
    launch(
        *(programs.read_runs, weight.device, divide_up(count, _READ_ROWS) * runs),
        *(aligned(weight, width), aligned(grid, width), indices, first, y, in_range),
        *(count, rows, width, runs, layout.groups, blocks_per_group(layout), bits, _READ_ROWS),
        enable_fp_fusion=False,
    )


def blocks_per_group(layout: Layout) -> int:
    """As the programs take it: 0 if a group is the whole row."""
    return layout.blocks if layout.groups > 1 else 0
