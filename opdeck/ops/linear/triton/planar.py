"""The operators on planes on a GPU: tile sizes around one tensor-core program."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.language.target_info import is_cuda

from opdeck._utils.tensors import HALF_TYPES
from opdeck.op_builder import Sample
from opdeck.op_builder.gpu.launch_plans import allocate, planned
from opdeck.ops._common.triton import as_rows, divide_up, launch, processor_count
from opdeck.ops.linear import planes
from opdeck.ops.linear.layout import BLOCK, Layout

from . import planar_programs as programs
from .inputs import aligned, assert_in_range, in_experts_order, rounded, safe_choices

_READ_ROWS = 32


class _Tile(NamedTuple):
    inputs: int
    rows: int
    splits: int
    warps: int


def _tile(x: Tensor, inputs: int, rows: int) -> _Tile:
    """With few inputs a program's warps share its columns, so that enough loads are in flight."""
    if inputs <= 8:  # only NVIDIA's tensor cores take so few
        return _Tile(8 if is_cuda() else 16, 16, 8, 8)
    if inputs <= 32:
        return _Tile(16, 32, 4, 4)
    if x.dtype not in HALF_TYPES:  # it keeps each block's product beside the sums
        return _Tile(32 if is_cuda() else 16, 64, 1, 4)
    is_large = divide_up(inputs, 128) * divide_up(rows, 128) >= processor_count(x.device)
    return _Tile(128, 128, 1, 8) if is_large and inputs > 64 else _Tile(64, 64, 1, 4)


@planned
def planar_linear(
    x: Tensor, weight: Tensor, grid: Tensor, bias: Tensor | None, rows: int, *format: int
) -> Tensor:
    return planar_linears(x, [weight], [grid], [] if bias is None else [bias], [rows], *format)


@planned
def planar_linears(
    x: Tensor,
    weights: list[Tensor],
    grids: list[Tensor],
    biases: list[Tensor],
    sizes: list[int],
    *format: int,
) -> Tensor:
    tile = _tile(x, x.numel() // format[0], sum(sizes))
    return _multiply(x, (weights, grids, biases), sizes, format, tile, None)


def planar_experts(
    x: Tensor, weight: Tensor, grid: Tensor, choices: Tensor, *layout: int
) -> Tensor:
    (rows, *format), count, experts = layout, choices.numel(), len(weight)
    if not count:
        return x.new_empty(*choices.shape, rows)
    safe, tile = safe_choices(choices, experts), _tile(x, count // experts, rows)
    x = x.expand(*choices.shape, -1).flatten(0, 1)

    def product(inputs: Tensor, routes: Tensor) -> Tensor:
        return _multiply(inputs, ([weight], [grid], []), [rows], format, tile, routes)

    if count > experts:
        y = in_experts_order(x, safe, experts, tile.inputs, product)
    else:  # few share an expert, so sorting would not pay
        each = torch.arange(count + 1, device=x.device)
        y = product(x, torch.stack([safe, each[:-1], each[1:]], 1))
    return y.view(*choices.shape, rows)


def _multiply(
    x: Tensor,
    layers: Sequence[list[Tensor]],
    sizes: list[int],
    format: Sequence[int],
    tile: _Tile,
    routes: Tensor | None,
) -> Tensor:
    layout = Layout(sizes[0], *format)
    width, inputs = layout.in_features, x.numel() // layout.in_features
    parts = [tuple(aligned(tensor, width) for tensor in tensors) for tensors in layers]
    y = allocate(x, (*x.shape[:-1], sum(sizes)))
    if x.dtype in HALF_TYPES:
        source: tuple[Any, ...] = (*as_rows(x), None)
    else:
        codes, factors = rounded(x, layout)
        width = layout.groups * layout.blocks * BLOCK
        source = (codes, width, factors)
    *firsts, tiles = accumulate((divide_up(size, tile.rows) for size in sizes), initial=0)
    places = tuple(zip(firsts, accumulate(sizes, initial=0), sizes, strict=False))
    input_tiles = divide_up(inputs, tile.inputs) if routes is None else len(routes)
    launch(
        *(programs.multiply, x.device, tiles * input_tiles),
        *(*source, *parts, places),
        *(y, sum(sizes), inputs, input_tiles, width, planes.runs_of(layout), layout.groups),
        *(routes, layout.shape[0], _per_group(layout), layout.bits, *tile[:3]),
        layout.in_features % (tile.splits * 16 // layout.bits * BLOCK) > 0,
        num_warps=tile.warps,
    )
    return y


def _per_group(layout: Layout) -> int:
    return layout.blocks if layout.groups > 1 else 0


def planar_rows(
    weight: Tensor, grid: Tensor, indices: Tensor, dtype: torch.dtype, *format: int
) -> Tensor:
    rows, width, bits, _ = layout = Layout(*format)
    y, runs = weight.new_empty(*indices.shape, width, dtype=dtype), planes.runs_of(layout)
    if count := indices.numel():
        in_range = weight.new_ones((), dtype=torch.int32)
        launch(
            *(programs.read_runs, weight.device, divide_up(count, _READ_ROWS) * runs),
            *(aligned(weight, width), aligned(grid, width), indices.contiguous(), y, in_range),
            *(count, rows, width, runs, layout.groups, _per_group(layout), bits, _READ_ROWS),
            enable_fp_fusion=False,
        )
        assert_in_range(in_range, rows)
    return y


def typical_calls() -> Iterator[Sample]:
    for bits, group_size in ((8, 4096), (4, 32)):
        layout = Layout(4096, 4096, bits, group_size)
        words, numbers = planes.shapes_of(layout)
        weight = torch.empty(words, dtype=torch.int16)
        grid = torch.empty(numbers, dtype=torch.float32 if bits == 8 else torch.bfloat16)
        x = torch.empty(512, 4096, dtype=torch.bfloat16)
        for inputs in (x[:1], x[:16], x[:64], x, x[:1].float(), x.float()):
            label = f"planes int{bits} x {len(inputs)} {str(inputs.dtype).removeprefix('torch.')}"
            yield Sample("planar_linear", (inputs, weight, grid, None, *layout), label)
        three = ([weight] * 3, [grid] * 3, [x[0]] * 3, [4096] * 3)
        yield Sample("planar_linears", (x[:1], *three, *layout[1:]), f"three planes int{bits}")
        routed = (x[:1, None], weight[None], grid[None], torch.zeros(1, 2, dtype=torch.int64))
        yield Sample("planar_experts", (*routed, *layout), f"expert planes int{bits}")
        args = (weight, grid, torch.zeros(4, dtype=torch.int64), torch.bfloat16, *layout)
        yield Sample("planar_rows", args, f"planes int{bits}")
