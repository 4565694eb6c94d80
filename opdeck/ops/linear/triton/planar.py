"""The operators on planes on a GPU."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdeck._utils.tensors import HALF_TYPES
from opdeck.op_builder import Sample
from opdeck.op_builder.contract.operator import Function
from opdeck.op_builder.gpu.launch_plans import allocate, planned
from opdeck.ops._common.sampling import normal
from opdeck.ops._common.triton import as_rows, divide_up, launch
from opdeck.ops.linear import operators
from opdeck.ops.linear.packings import planes
from opdeck.ops.linear.packings.layout import BLOCK, Layout

from . import planar_programs as programs
from .dequantized import READ_ROWS, Reader, chosen_rows
from .inputs import aligned, rounded
from .products import Product, Shapes, Tile, by_experts, places_of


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
    multiply = product.choose(x, sum(sizes), (*format[1:], grids[0].dtype))
    return multiply(x, weights, grids, biases, sizes, *format)


def planar_experts(
    x: Tensor, weight: Tensor, grid: Tensor, choices: Tensor, *layout: int
) -> Tensor:
    rows, *format = layout

    def on_tile(tile: Tile, inputs: Tensor, routes: Tensor) -> Tensor:
        return _on_tile(tile, inputs, [weight], [grid], [], [rows], *format, routes=routes)

    def reader(pick: Function) -> Reader:
        return partial(_read, pick(weight), pick(grid), Layout(*layout))

    return by_experts(x, choices, len(weight), rows, on_tile, reader)


def planar_rows(
    weight: Tensor, grid: Tensor, indices: Tensor, dtype: torch.dtype, *layout: int
) -> Tensor:
    return chosen_rows(partial(_read, weight, grid, Layout(*layout)), indices, dtype, *layout[:2])


def _on_tile(
    tile: Tile,
    x: Tensor,
    weights: list[Tensor],
    grids: list[Tensor],
    biases: list[Tensor],
    sizes: list[int],
    *format: int,
    routes: Tensor | None = None,
) -> Tensor:
    layout = Layout(sizes[0], *format)
    width, inputs = layout.in_features, x.numel() // layout.in_features
    parts = [tuple(aligned(each, width) for each in part) for part in (weights, grids, biases)]
    y = allocate(x, (*x.shape[:-1], sum(sizes)))
    if x.dtype in HALF_TYPES:
        source: tuple[Any, ...] = (*as_rows(x), None)
    else:
        codes, factors = rounded(x, layout)
        width = layout.groups * layout.blocks * BLOCK
        source = (codes, width, factors)
    places, tiles = places_of(sizes, tile)
    input_tiles = divide_up(inputs, tile.inputs) if routes is None else len(routes)
    launch(
        *(programs.multiply, x.device, tiles * input_tiles),
        *(*source, *parts, places),
        *(y, sum(sizes), inputs, input_tiles, width, planes.runs_of(layout), layout.groups),
        *(routes, layout.shape[0], _blocks_per_group(layout), layout.bits, *tile[:3]),
        layout.in_features % (tile.splits * 16 // layout.bits * BLOCK) > 0,
        num_warps=tile.warps,
    )
    return y


def _by_vendor(
    linears: Function,
    x: Tensor,
    weights: list[Tensor],
    grids: list[Tensor],
    biases: Sequence[Tensor],
    sizes: list[int],
    *format: int,
) -> Tensor:
    layers = zip(weights, grids, (Layout(size, *format) for size in sizes), strict=True)
    return linears(x, [partial(_read, *layer) for layer in layers], biases, sizes)


def _read(
    weight: Tensor,
    grid: Tensor,
    layout: Layout,
    y: Tensor,
    count: int,
    first: int,
    indices: Tensor | None,
    in_range: Tensor | None,
) -> None:
    (rows, width, bits, _), runs = layout, planes.runs_of(layout)
    launch(
        *(programs.read_runs, weight.device, divide_up(count, READ_ROWS) * runs),
        *(aligned(weight, width), aligned(grid, width), indices, first, y, in_range),
        *(count, rows, width, runs, layout.groups, _blocks_per_group(layout), bits, READ_ROWS),
        enable_fp_fusion=False,
    )


def _blocks_per_group(layout: Layout) -> int:
    """As the programs take it: 0 if a group is the whole row."""
    return layout.blocks if layout.groups > 1 else 0


def _example(shapes: Shapes, generator: torch.Generator) -> tuple[Any, ...]:
    bits, group_size, grid_type = shapes.format
    layout = Layout(shapes.rows, shapes.width, bits, group_size)
    words, numbers = planes.shapes_of(layout)
    weight = torch.empty(words, dtype=torch.int16).random_(-(2**15), 2**15, generator=generator)
    grid = (1 + torch.rand(numbers, generator=generator, dtype=torch.float32)) / 2 ** (bits + 4)
    grid[..., 1:] *= -8  # int4's offsets
    x = normal(generator, shapes.inputs, shapes.width, dtype=shapes.dtype)
    return x, [weight], [grid.to(grid_type)], [], [shapes.rows], *layout[1:]


product = Product(operators.planar_linears, _on_tile, _by_vendor, _example)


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
