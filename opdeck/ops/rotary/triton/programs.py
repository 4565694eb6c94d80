"""The programs that rotate heads, and split them first."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import (
    load,
    narrow,
    program,
    store,
    widen,
)


@triton.jit
def _rotate_heads(x, y, cos, sin, source, target, angles, rows_mask, half, BLOCK: tl.constexpr):
    """Copies the heads at those offsets, rotated unless `cos` is None."""
    for start in range(0, half, BLOCK):
        i = start + tl.arange(0, BLOCK)[None, :]
        j = i + half
        mask = rows_mask & (i < half)
        a = load(x + source + i, mask)
        b = load(x + source + j, mask)
        if cos is not None:
            rotated = a * load(cos + angles + i, mask) - b * load(sin + angles + i, mask)
            b = b * load(cos + angles + j, mask) + a * load(sin + angles + j, mask)
            a = rotated
        store(y + target + i, a, mask)
        store(y + target + j, b, mask)


@triton.jit
def _move(x, y, cos, sin, heads, tile, sizes, HEADS: tl.constexpr, BLOCK: tl.constexpr):
    """HEADS of the `heads` vectors that each token has at `x`; rotated unless `cos` is None."""
    x_stride, table_stride, rows, tokens, half = sizes
    each = tile * HEADS + tl.arange(0, HEADS)[:, None]
    row = each // heads
    head = each % heads
    sequence = row // tokens
    token = row % tokens
    source = row * x_stride + head * 2 * half
    target = ((sequence * heads + head) * tokens + token) * 2 * half
    angles = sequence * table_stride + token * 2 * half
    _rotate_heads(x, y, cos, sin, source, target, angles, row < rows, half, BLOCK)


@triton.jit(do_not_specialize=["rows", "tokens", "query_tiles", "key_tiles"])
def split(
    x,
    x_stride,
    cos,
    sin,
    table_stride,
    query,
    key,
    value,
    rows,
    tokens,
    heads,
    kv_heads,
    half,
    query_tiles,
    key_tiles,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    sizes = (x_stride, table_stride, rows, tokens, half)
    size = tl.cast(half, tl.int64) * 2
    tile = program() - query_tiles
    if tile < 0:
        _move(x, query, cos, sin, heads, program(), sizes, HEADS, BLOCK)
    elif tile < key_tiles:
        _move(x + heads * size, key, cos, sin, kv_heads, tile, sizes, HEADS, BLOCK)
    else:
        values = x + (heads + kv_heads) * size
        _move(values, value, None, None, kv_heads, tile - key_tiles, sizes, HEADS, BLOCK)


@triton.jit(do_not_specialize=["rows", "middle", "inner"])
def rotate(
    x, x_stride, cos, sin, outer_step, middle_step, inner_step, y, rows, middle, inner, half,
    HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The steps are the tables' strides, with 0 where they broadcast."""
    row = program() * HEADS + tl.arange(0, HEADS)[:, None]
    run = row // inner
    angles = run // middle * outer_step + run % middle * middle_step + row % inner * inner_step
    _rotate_heads(x, y, cos, sin, row * x_stride, row * 2 * half, angles, row < rows, half, BLOCK)


@triton.jit
def _places(pair, half, NEIGHBOURS: tl.constexpr):
    if NEIGHBOURS:
        return 2 * pair, 2 * pair + 1
    else:
        return pair, pair + half


@triton.jit
def _times(values, table, mask):
    return widen(narrow(values * load(table, mask), table.dtype.element_ty))


@triton.jit(do_not_specialize=["rows", "middle", "inner"])
def rotate_pairs(
    x, x0, x1, x2, x3, cos, cos0, cos1, cos2, cos3, sin, sin0, sin1, sin2, sin3,
    y, rows, middle, inner, size, half,
    READS_NEIGHBOURS: tl.constexpr, WRITES_NEIGHBOURS: tl.constexpr, BY_PAIR: tl.constexpr,
    HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each input is followed by its four strides."""
    row = program() * HEADS + tl.arange(0, HEADS)[:, None]
    a, b, c = row // inner // middle, row // inner % middle, row % inner
    heads, results = x + a * x0 + b * x1 + c * x2, y + row * size
    cosines, sines = cos + a * cos0 + b * cos1 + c * cos2, sin + a * sin0 + b * sin1 + c * sin2
    columns = tl.arange(0, BLOCK)[None, :].to(tl.int64)
    for start in range(0, half, BLOCK):
        pair = start + columns
        mask = (row < rows) & (pair < half)
        i, j = _places(pair, half, READS_NEIGHBOURS)
        first, second = load(heads + i * x3, mask), load(heads + j * x3, mask)
        i, j = _places(pair, half, WRITES_NEIGHBOURS)
        if BY_PAIR:
            m, n = pair, pair
        else:
            m, n = i, j
        rotated = _times(first, cosines + m * cos3, mask) - _times(second, sines + m * sin3, mask)
        store(results + i, rotated, mask)
        rotated = _times(second, cosines + n * cos3, mask) + _times(first, sines + n * sin3, mask)
        store(results + j, rotated, mask)
    for start in range(2 * half, size, BLOCK):
        rest = start + columns
        is_there = (row < rows) & (rest < size)
        tl.store(results + rest, tl.load(heads + rest * x3, is_there), is_there)
