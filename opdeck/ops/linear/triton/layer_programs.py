"""How a product's program finds its layer and its inputs, in whatever packing the weights are.

- `places` has each layer's first tile of rows, its first column of y and its rows.
- `routes`, unless None, has each tile of inputs' expert, its first row and its expert's end.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import load, store


@triton.jit
def layer_of(tile, tensors, places):
    own = tensors[0]
    for i in tl.static_range(1, len(tensors)):
        own = tl.where(tile >= places[i][0], tensors[i], own)
    return own


@triton.jit
def place_of(tile, places):
    first, column, rows = places[0]
    for i in tl.static_range(1, len(places)):
        is_later = tile >= places[i][0]
        first = tl.where(is_later, places[i][0], first)
        column = tl.where(is_later, places[i][1], column)
        rows = tl.where(is_later, places[i][2], rows)
    return first, column, rows


@triton.jit
def inputs_of(part, inputs, routes, INPUTS: tl.constexpr):
    """That tile of inputs' expert, its first row, and where the rows that count end."""
    if routes is None:
        return 0, part * INPUTS, inputs
    else:
        route = routes + 3 * part
        return tl.load(route), tl.load(route + 1), tl.load(route + 2)


@triton.jit
def store_results(y, sums, biases, places, first, row, rows, present):
    for i in tl.static_range(len(biases)):
        sums += load(biases[i] + row, (row < rows) & (first == places[i][0]))
    store(y + row, sums, present & (row < rows))
