"""The operators on tiles and on compact tiles, on a GPU."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdeck._utils.tensors import HALF_TYPES
from opdeck.op_builder import Sample
from opdeck.op_builder.contract.operator import Function
from opdeck.op_builder.gpu.launch_plans import allocate, planned
from opdeck.ops._common.sampling import normal
from opdeck.ops._common.triton import as_rows, divide_up, launch, processor_count
from opdeck.ops.linear import operators, reference
from opdeck.ops.linear.compact_samples import random_weight
from opdeck.ops.linear.packings import compact
from opdeck.ops.linear.packings.layout import BLOCK, TILE, Layout
from opdeck.ops.linear.packings.schemes import NUMBERED, SCHEMES

from . import programs
from .dequantized import READ_ROWS, Reader, chosen_rows
from .formats import Tiled, of_compact, of_tiles
from .inputs import aligned, rounded
from .products import Product, Shapes, Tile, by_experts, places_of, tiles_for

Tensors = list[Tensor]

_READ_BLOCKS = 4
_EXAMPLE_TILES = 5  # a larger example repeats them


class Kind(NamedTuple):
    """A compact weight's arguments, after its shape."""

    bits: int
    group_size: int
    levels: int
    scales: int

    def __str__(self) -> str:
        packing = NUMBERED[self.levels, self.scales].packing
        return f"{self.bits} bits in groups of {self.group_size}: {packing}"


@planned
def quantized_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *layout: int) -> Tensor:
    return _rounding_linears(x, [of_tiles(weight, *layout)], _listed(bias))


@planned
def quantized_linears(
    x: Tensor, weights: Tensors, biases: Tensors, sizes: list[int], *format: int
) -> Tensor:
    layers = [of_tiles(*layer, *format) for layer in zip(weights, sizes, strict=True)]
    return _rounding_linears(x, layers, biases)


def expert_linear(x: Tensor, weight: Tensor, choices: Tensor, *layout: int) -> Tensor:
    return _experts(x, of_tiles(weight, *layout), choices, rounds=True)


def transposed_linear(grad: Tensor, weight: Tensor, *layout: int) -> Tensor:
    return _transposed(grad, of_tiles(weight, *layout))


def weight_rows(weight: Tensor, indices: Tensor, dtype: torch.dtype, *layout: int) -> Tensor:
    return _rows(of_tiles(weight, *layout), indices, dtype)


@planned
def compact_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *format: int) -> Tensor:
    return _rounding_linears(x, [of_compact(weight, *format)], _listed(bias))


@planned
def compact_linears(x: Tensor, weights: Tensors, biases: Tensors, *formats: Any) -> Tensor:
    return _rounding_linears(x, _layers(weights, *formats), biases)


def compact_experts(x: Tensor, weight: Tensor, choices: Tensor, *format: int) -> Tensor:
    return _experts(x, of_compact(weight, *format), choices, rounds=True)


def compact_transposed(grad: Tensor, weight: Tensor, *format: int) -> Tensor:
    return _transposed(grad, of_compact(weight, *format))


def compact_rows(weight: Tensor, indices: Tensor, dtype: torch.dtype, *format: int) -> Tensor:
    return _rows(of_compact(weight, *format), indices, dtype)


@planned
def compact_device_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, rows: int, width: int, *kind: int
) -> Tensor:
    kinds = ([each] for each in kind)
    return compact_device_linears(x, [weight], _listed(bias), [rows], width, *kinds)


@planned
def compact_device_linears(
    x: Tensor, weights: Tensors, biases: Tensors, sizes: list[int], width: int, *kinds: list[int]
) -> Tensor:
    multiply = product.choose(x, sum(sizes), tuple(dict.fromkeys(map(Kind, *kinds))))
    return multiply(x, weights, biases, sizes, width, *kinds)


def compact_device_experts(x: Tensor, weight: Tensor, choices: Tensor, *format: int) -> Tensor:
    return _experts(x, of_compact(weight, *format), choices, rounds=x.dtype not in HALF_TYPES)


def _listed(bias: Tensor | None) -> Tensors:
    return [] if bias is None else [bias]


def _layers(weights: Tensors, sizes: list[int], width: int, *kinds: list[int]) -> list[Tiled]:
    layers = zip(weights, sizes, *kinds, strict=True)
    return [of_compact(weight, size, width, *kind) for weight, size, *kind in layers]


def _rounding_linears(x: Tensor, layers: list[Tiled], biases: Tensors) -> Tensor:
    inputs, rows = x.numel() // x.shape[-1], sum(layer.rows for layer in layers)
    tile = tiles_for(torch.float32, inputs, rows, processor_count(x.device))[0]
    return _multiply(layers, biases, True, tile, x)


def _on_tile(tile: Tile, x: Tensor, weights: Tensors, biases: Tensors, *formats: Any) -> Tensor:
    return _multiply(_layers(weights, *formats), biases, x.dtype not in HALF_TYPES, tile, x)


def _by_vendor(
    linears: Function, x: Tensor, weights: Tensors, biases: Tensors, *formats: Any
) -> Tensor:
    readers = [partial(_read, layer) for layer in _layers(weights, *formats)]
    return linears(x, readers, biases, formats[0])


def _experts(x: Tensor, stack: Tiled, choices: Tensor, *, rounds: bool) -> Tensor:
    def reader(pick: Callable[[Tensor], Tensor]) -> Reader:
        return partial(_read, stack._replace(weight=pick(stack.weight)))

    on_tile, experts = partial(_multiply, [stack], [], rounds), len(stack.weight)
    return by_experts(x, choices, experts, stack.rows, on_tile, None if rounds else reader)


def _multiply(
    layers: Sequence[Tiled],
    biases: Tensors,
    rounds: bool,
    tile: Tile,
    x: Tensor,
    routes: Tensor | None = None,
) -> Tensor:
    """Neighbours of one format share a launch."""
    grouping, blocks = layers[0].grouping, layers[0].blocks
    width, inputs = grouping.in_features, x.numel() // grouping.in_features
    biases = [aligned(bias, width) for bias in biases]
    y = allocate(x, (*x.shape[:-1], sum(layer.rows for layer in layers)))
    if rounds:
        codes, factors = rounded(x, grouping)
        source: tuple[Any, ...] = (codes, width := blocks * BLOCK, factors)
    else:
        source = (*as_rows(x), None)
    input_tiles = divide_up(inputs, tile.inputs) if routes is None else len(routes)
    # A rounded input has a step for each block, and so a dot for each. With many inputs,
    # or with no dot, four blocks would not fit in the registers.
    at_once = 1 if rounds else 4 if 1 < tile.inputs < 64 else 2
    splits = 2 * tile.splits if rounds and tile.splits > 1 else tile.splits
    column = 0
    for (format, tile_bytes), run in groupby(layers, attrgetter("format", "tile_bytes")):
        weights, sizes = zip(*(layer[:2] for layer in run), strict=True)
        places, tiles = places_of(sizes, tile, column)
        launch(
            *(programs.multiply_tiles, x.device, tiles * input_tiles),
            *(*source, weights, tuple(biases[: len(sizes)]), places),
            *(y, y.shape[-1], inputs, input_tiles, width, blocks, tile_bytes),
            *(routes, divide_up(sizes[0], TILE), format, at_once, tile.inputs, tile.rows, splits),
            width % (splits * at_once * BLOCK) > 0,
            num_warps=tile.warps,
        )
        column, biases = column + sum(sizes), biases[len(sizes) :]
    return y


def _transposed(grad: Tensor, tiled: Tiled) -> Tensor:
    """The vendor's product, on a piece of the weight at a time."""
    if not grad.numel():
        return grad.new_empty(*grad.shape[:-1], tiled.grouping.in_features)
    return reference.transposed_product(grad, lambda *args: _rows(tiled, *args[:2]), tiled.grouping)


def _rows(tiled: Tiled, indices: Tensor, dtype: torch.dtype) -> Tensor:
    return chosen_rows(partial(_read, tiled), indices, dtype, *tiled.grouping[:2])


def _read(
    tiled: Tiled,
    y: Tensor,
    count: int,
    first: int,
    indices: Tensor | None,
    in_range: Tensor | None,
) -> None:
    (rows, width, _, group_size), per_group = tiled.grouping, tiled.format.per_group
    if tiled.grouping.groups == 1 and per_group:
        group_size = per_group * BLOCK
    tiles = divide_up(count, READ_ROWS) * divide_up(tiled.blocks, _READ_BLOCKS)
    launch(
        *(programs.read_rows, y.device, tiles, tiled.weight, indices, first, y, in_range),
        *(count, rows, width, group_size, tiled.blocks, tiled.tile_bytes),
        *(tiled.format, READ_ROWS, _READ_BLOCKS),
        enable_fp_fusion=False,
    )


def _example(shapes: Shapes, generator: torch.Generator) -> tuple[Any, ...]:
    """A weight of each kind."""
    kinds, weights = shapes.format, []
    tiles = divide_up(shapes.rows, TILE * len(kinds))
    for bits, group_size, *scheme in kinds:
        layout = Layout(_EXAMPLE_TILES * TILE, shapes.width, bits, group_size)
        some = random_weight(generator, layout, NUMBERED[scheme[0], scheme[1]])
        weights.append(some[torch.arange(tiles) % _EXAMPLE_TILES])
    x = normal(generator, shapes.inputs, shapes.width, dtype=shapes.dtype)
    sizes = [tiles * TILE] * len(kinds)
    return x, weights, [], sizes, shapes.width, *map(list, zip(*kinds, strict=True))


product = Product(operators.compact_device_linears, _on_tile, _by_vendor, _example)


def typical_calls() -> Iterator[Sample]:
    args: tuple[Any, ...]
    x = torch.empty(512, 4096, dtype=torch.bfloat16)
    indices, choices = torch.zeros(4, dtype=torch.int64), torch.zeros(1, 2, dtype=torch.int64)
    for bits, group_size in ((8, 4096), (4, 32)):
        layout = Layout(4096, 4096, bits, group_size)
        weight = torch.empty(layout.shape, dtype=torch.uint8)
        for inputs in (1, 512):
            args = (x[:inputs], weight, x[0], *layout)
            yield Sample("quantized_linear", args, f"int{bits} x {inputs}")
        yield Sample("weight_rows", (weight, indices, x.dtype, *layout), f"int{bits}")
    for name, packing, bits, group_size, counts in (
        ("Q4_K", "offsets, multiples", 4, 32, (1, 16, 64, 512)),
        ("Q5_K", "offsets, multiples", 5, 32, (1,)),
        ("Q6_K", "signed, multiples", 6, 16, (1, 512)),
        ("Q8_0", "signed, float16", 8, 32, (1,)),
        ("IQ4_XS", "iq4, multiples", 4, 32, (1,)),
    ):
        layout, scheme = Layout(4096, 4096, bits, group_size), SCHEMES[packing]
        weight = torch.empty(compact.shape_of(layout, scheme), dtype=torch.uint8)
        format = (*layout, *map(int, scheme))
        for inputs in counts:
            args = (x[:inputs], weight, None, *format)
            yield Sample("compact_device_linear", args, f"{name} x {inputs}")
        if name == "Q4_K":
            routed = (x[:1, None], weight[None], choices, *format)
            yield Sample("compact_device_experts", routed, f"experts {name}")
            yield Sample("compact_rows", (weight, indices, x.dtype, *format), name)
