"""The operators on planes on a GPU: tile sizes around one tensor-core program."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.language.target_info import is_cuda

from opdeck._utils.tensors import HALF_TYPES
from opdeck.op_builder import Sample, Tuner
from opdeck.op_builder.contract.operator import Function
from opdeck.op_builder.gpu.launch_plans import allocate, planned
from opdeck.ops._common.sampling import normal
from opdeck.ops._common.tensor_cores import has_tensor_cores
from opdeck.ops._common.triton import as_rows, divide_up, launch, processor_count, size_class
from opdeck.ops.linear import operators, planes
from opdeck.ops.linear.layout import BLOCK, Layout
from opdeck.ops.linear.routing import in_blocks

from . import dequantized
from . import planar_programs as programs
from .inputs import aligned, assert_in_range, in_experts_order, rounded, safe_choices

_INPUTS = (8, 16, 32, 64, 256, 1024)  # the classes of x's rows
_MANY_INPUTS = 256  # from this class on, dequantizing may cost less than a better product saves
_MOST_SINGLY = 16  # inputs that each read the weight, where a dot would get no tensor cores
# In weights. With fewer, the launch takes most of the time. More behave like so many.
_SMALLEST_TUNED, _LARGEST_EXAMPLE = 2**18, 2**26
_MOST_ROWS = 16384  # of an example, whose results would otherwise outgrow its weight


class _Tile(NamedTuple):
    inputs: int
    rows: int
    splits: int
    warps: int

    def __str__(self) -> str:
        return f"{self.inputs}x{self.rows}/{self.splits}"


class Shapes(NamedTuple):
    """A class of calls with a 16-bit x."""

    dtype: torch.dtype
    inputs: int
    layout: Layout
    grid_type: torch.dtype
    processors: int

    def __str__(self) -> str:
        rows, width, bits, group_size = self.layout
        weight = f"int{bits} {rows} x {width}, groups of {group_size}"
        return f"{self.dtype}, {weight}, {self.inputs} inputs"


def _tiles(dtype: torch.dtype, inputs: int, rows: int, processors: int) -> list[_Tile]:
    """Those worth trying, with the likeliest first.

    With few inputs a program's warps share its columns, so that enough loads are in flight.
    """
    if inputs <= _MOST_SINGLY and not has_tensor_cores():
        return [_Tile(1, 16, 8, 8), _Tile(1, 16, 4, 4)]
    if inputs <= 8:
        least = 8 if is_cuda() else 16  # only NVIDIA's tensor cores take so few
        return [_Tile(least, 16, 8, 8), _Tile(least, 16, 4, 4), _Tile(least, 32, 4, 4)]
    if inputs <= 32:
        return [_Tile(16, 32, 4, 4), _Tile(16, 16, 4, 4), _Tile(32, 64, 1, 4)]
    if dtype not in HALF_TYPES:  # it keeps each block's product beside the sums
        return [_Tile(32 if is_cuda() else 16, 64, 1, 4)]
    small, large = _Tile(64, 64, 1, 4), _Tile(128, 128, 1, 8)
    if inputs <= 64:
        return [small, _Tile(32, 64, 1, 4), _Tile(16, 32, 4, 4)]
    is_large = divide_up(inputs, large.inputs) * divide_up(rows, large.rows) >= processors
    return [*((large, small) if is_large else (small, large)), _Tile(128, 64, 1, 4)]


def _needs_vendors_product(dtype: torch.dtype, inputs: int) -> bool:
    return inputs > _MOST_SINGLY and dtype in HALF_TYPES and not has_tensor_cores()


def _configurations(shapes: Shapes) -> dict[str, Function]:
    if _needs_vendors_product(shapes.dtype, shapes.inputs):
        return {"torch": dequantized.in_fp16}
    tiles = _tiles(shapes.dtype, shapes.inputs, shapes.layout.out_features, shapes.processors)
    found: dict[str, Function] = {str(tile): partial(_on_tile, tile) for tile in tiles}
    if shapes.inputs >= _MANY_INPUTS:
        found["torch"] = dequantized.planar_linears
    return found


def _example(shapes: Shapes, generator: torch.Generator) -> tuple[Any, ...]:
    rows, width, bits, _ = layout = shapes.layout
    words, numbers = planes.shapes_of(layout)
    weight = torch.empty(words, dtype=torch.int16).random_(-(2**15), 2**15, generator=generator)
    grid = (1 + torch.rand(numbers, generator=generator, dtype=torch.float32)) / 2 ** (bits + 4)
    grid[..., 1:] *= -8  # int4's offsets
    x = normal(generator, shapes.inputs, width, dtype=shapes.dtype)
    return x, [weight], [grid.to(shapes.grid_type)], [], [rows], *layout[1:]


tuner = Tuner(operators.planar_linears, _configurations, _example)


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
    width, processors = format[0], processor_count(x.device)
    inputs, rows = x.numel() // width, sum(sizes)
    if inputs and x.dtype in HALF_TYPES and rows * width >= _SMALLEST_TUNED:
        layout = Layout(min(rows, _MOST_ROWS, _LARGEST_EXAMPLE // width), *format)
        shapes = Shapes(x.dtype, size_class(inputs, _INPUTS), layout, grids[0].dtype, processors)
        multiply = tuner.choose(shapes, x.device)
    elif _needs_vendors_product(x.dtype, inputs):
        multiply = dequantized.in_fp16
    else:
        multiply = partial(_on_tile, _tiles(x.dtype, inputs, rows, processors)[0])
    return multiply(x, weights, grids, biases, sizes, *format)


def _on_tile(
    tile: _Tile,
    x: Tensor,
    weights: list[Tensor],
    grids: list[Tensor],
    biases: list[Tensor],
    sizes: list[int],
    *format: int,
) -> Tensor:
    return _multiply(x, (weights, grids, biases), sizes, format, tile, None)


def planar_experts(
    x: Tensor, weight: Tensor, grid: Tensor, choices: Tensor, *layout: int
) -> Tensor:
    (rows, *format), count, experts = layout, choices.numel(), len(weight)
    if not count:
        return x.new_empty(*choices.shape, rows)
    safe = safe_choices(choices, experts)
    if _needs_vendors_product(x.dtype, count // experts):

        def by_vendor(inputs: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
            return dequantized.in_fp16(inputs, [pick(weight)], [pick(grid)], [], [rows], *format)

        return in_blocks(x, safe.view(choices.shape), experts, rows, by_vendor)
    tile = _tiles(x.dtype, count // experts, rows, processor_count(x.device))[0]
    x = x.expand(*choices.shape, -1).flatten(0, 1)

    def product(inputs: Tensor, routes: Tensor) -> Tensor:
        return _multiply(inputs, ([weight], [grid], []), [rows], format, tile, routes)

    if count > experts and tile.inputs > 1:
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
        *(routes, layout.shape[0], dequantized.blocks_per_group(layout), layout.bits, *tile[:3]),
        layout.in_features % (tile.splits * 16 // layout.bits * BLOCK) > 0,
        num_warps=tile.warps,
    )
    return y


def planar_rows(
    weight: Tensor, grid: Tensor, indices: Tensor, dtype: torch.dtype, *format: int
) -> Tensor:
    layout = Layout(*format)
    y = weight.new_empty(*indices.shape, layout.in_features, dtype=dtype)
    if count := indices.numel():
        indices, in_range = indices.contiguous(), weight.new_ones((), dtype=torch.int32)
        dequantized.read_rows(weight, grid, layout, y, count, indices=indices, in_range=in_range)
        assert_in_range(in_range, layout.out_features)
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
