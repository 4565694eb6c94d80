"""How a product is launched, in whatever packing: its tile sizes, their tuning, and experts."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.language.target_info import is_cuda

from opdeck._utils.tensors import HALF_TYPES
from opdeck.op_builder import Tuner
from opdeck.op_builder.contract.operator import Function, Operator
from opdeck.ops._common.tensor_cores import has_tensor_cores
from opdeck.ops._common.triton import divide_up, processor_count, size_class
from opdeck.ops.linear.routing import in_blocks

from . import dequantized
from .inputs import in_experts_order, safe_choices

_INPUTS = (8, 16, 32, 64, 256, 1024)  # the classes of x's rows
_MANY_INPUTS = 256  # from this class on, dequantizing for the vendor's product may be faster
_MAX_INPUTS_WITHOUT_DOT = 16  # without tensor cores, so many inputs each read the weight
# In weights. Smaller calls are bound by the launch, and larger ones are tuned at this size.
_SMALLEST_TUNED, _LARGEST_EXAMPLE = 2**18, 2**26
_MAX_EXAMPLE_ROWS = 16384  # of an example, whose results would otherwise outgrow its weight


class Tile(NamedTuple):
    inputs: int
    rows: int
    splits: int
    warps: int

    def __str__(self) -> str:
        return f"{self.inputs}x{self.rows}/{self.splits}"


class Shapes(NamedTuple):
    """A class of calls with a 16-bit x. `format` is the rest of what sets their weights apart."""

    dtype: torch.dtype
    inputs: int
    rows: int
    width: int
    format: tuple[Any, ...]
    processors: int

    def __str__(self) -> str:
        weight = f"{self.rows} x {self.width} ({', '.join(map(str, self.format))})"
        return f"{self.dtype}, {weight}, {self.inputs} inputs"


class Product:
    """The ways to compute an operator that multiplies x by several weights.

    They are `on_tile(tile, *args)`, and `by_vendor(linears, *args)` with one of dequantized.py.
    """

    def __init__(
        self, operator: Operator, on_tile: Function, by_vendor: Function, example: Function
    ) -> None:
        self._on_tile, self._by_vendor = on_tile, by_vendor
        self.tuner: Tuner[Shapes] = Tuner(operator, self._configurations, example)

    def choose(self, x: Tensor, rows: int, format: tuple[Any, ...]) -> Function:
        width, processors = x.shape[-1], processor_count(x.device)
        inputs = x.numel() // width
        if inputs and x.dtype in HALF_TYPES and rows * width >= _SMALLEST_TUNED:
            sizes = (
                size_class(inputs, _INPUTS),
                min(rows, _MAX_EXAMPLE_ROWS, _LARGEST_EXAMPLE // width),
            )
            return self.tuner.choose(Shapes(x.dtype, *sizes, width, format, processors), x.device)
        if needs_vendor_product(x.dtype, inputs):
            return partial(self._by_vendor, dequantized.in_fp16)
        return partial(self._on_tile, tiles_for(x.dtype, inputs, rows, processors)[0])

    def _configurations(self, shapes: Shapes) -> dict[str, Function]:
        if needs_vendor_product(shapes.dtype, shapes.inputs):
            return {"torch": partial(self._by_vendor, dequantized.in_fp16)}
        tiles = tiles_for(shapes.dtype, shapes.inputs, shapes.rows, shapes.processors)
        found: dict[str, Function] = {str(tile): partial(self._on_tile, tile) for tile in tiles}
        if shapes.inputs >= _MANY_INPUTS:
            found["torch"] = partial(self._by_vendor, dequantized.linears)
        return found


def tiles_for(dtype: torch.dtype, inputs: int, rows: int, processors: int) -> list[Tile]:
    """Those worth trying, with the likeliest first.

    With few inputs a program's warps share its columns, so that enough loads are in flight.
    """
    if inputs <= _MAX_INPUTS_WITHOUT_DOT and not has_tensor_cores():
        return [Tile(1, 16, 8, 8), Tile(1, 16, 4, 4)]
    if inputs <= 8:
        least = 8 if is_cuda() else 16  # only NVIDIA's tensor cores take so few
        return [Tile(least, 16, 8, 8), Tile(least, 16, 4, 4), Tile(least, 32, 4, 4)]
    if inputs <= 32:
        return [Tile(16, 32, 4, 4), Tile(16, 16, 4, 4), Tile(32, 64, 1, 4)]
    if dtype not in HALF_TYPES:  # it keeps each block's product beside the sums
        return [Tile(32 if is_cuda() else 16, 64, 1, 4)]
    small, large = Tile(64, 64, 1, 4), Tile(128, 128, 1, 8)
    if inputs <= 64:
        return [small, Tile(32, 64, 1, 4), Tile(16, 32, 4, 4)]
    is_large = divide_up(inputs, large.inputs) * divide_up(rows, large.rows) >= processors
    return [*((large, small) if is_large else (small, large)), Tile(128, 64, 1, 4)]


def needs_vendor_product(dtype: torch.dtype, inputs: int) -> bool:
    return inputs > _MAX_INPUTS_WITHOUT_DOT and dtype in HALF_TYPES and not has_tensor_cores()


def places_of(
    sizes: Sequence[int], tile: Tile, column: int = 0
) -> tuple[tuple[tuple[int, int, int], ...], int]:
    """As the programs take them, for results from that column on, and the tiles of rows in all."""
    *firsts, tiles = accumulate((divide_up(size, tile.rows) for size in sizes), initial=0)
    return tuple(zip(firsts, accumulate(sizes, initial=column), sizes, strict=False)), tiles


def by_experts(
    x: Tensor,
    choices: Tensor,
    experts: int,
    rows: int,
    on_tile: Callable[[Tile, Tensor, Tensor], Tensor],
    reader: Callable[[Callable[[Tensor], Tensor]], dequantized.Reader] | None,
) -> Tensor:
    """By `on_tile(tile, x, routes)`. `reader(pick)` is an expert's, or None if x is rounded."""
    if not (count := choices.numel()):
        return x.new_empty(*choices.shape, rows)
    safe, dtype = safe_choices(choices, experts), x.dtype if reader else torch.float32
    if reader and needs_vendor_product(dtype, count // experts):

        def by_vendor(inputs: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
            return dequantized.in_fp16(inputs, [reader(pick)], [], [rows])

        return in_blocks(x, safe.view(choices.shape), experts, rows, by_vendor)
    tile = tiles_for(dtype, count // experts, rows, processor_count(x.device))[0]
    x = x.expand(*choices.shape, -1).flatten(0, 1)
    if count > experts and tile.inputs > 1:
        y = in_experts_order(x, safe, experts, tile.inputs, partial(on_tile, tile))
    else:  # few share an expert, so sorting would not pay
        each = torch.arange(count + 1, device=x.device)
        y = on_tile(tile, x, torch.stack([safe, each[:-1], each[1:]], 1))
    return y.view(*choices.shape, rows)
