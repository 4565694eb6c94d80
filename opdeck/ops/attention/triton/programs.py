"""Attention's Triton programs, in the manner of flash decoding.

A program keeps an online softmax for each of its heads: the greatest score, the sum of weights and
the weighted values. Where the tokens are split among programs, `join_splits` merges their results.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import load, operand, program, store, widen
from opdeck.ops.attention import narrow

_NO_SCORE = tl.constexpr(-3e38)  # finite, since -inf less -inf is NaN
_MASKED = tl.constexpr(-3.38e38)  # an additive mask holds its type's lowest value
_GROUP, _GRID_BYTES = tl.constexpr(narrow.GROUP), tl.constexpr(narrow.GRID_BYTES)
_MIN_STEP, _INFINITY = tl.constexpr(narrow.MIN_STEP), tl.constexpr(float("inf"))
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves no bits below one


@triton.jit
def _visible_tokens(cache, token):
    """Which tokens are unmasked, and what an additive mask adds to their scores."""
    _, _, _, _, mask, tokens, _, _ = cache
    visible, added = token < tokens, 0.0
    if mask is not None:
        entries = tl.load(mask + token, visible, other=0)
        if entries.dtype.is_floating():
            added = widen(entries)
            visible &= ~(added <= (-65504.0 if entries.dtype == tl.float16 else _MASKED))
        else:
            visible &= entries != 0
    return visible, added


@triton.jit
def _bfloat16_at(pointers, mask):
    """From two bytes, since a row may start anywhere."""
    low, high = tl.load(pointers, mask, other=0), tl.load(pointers + 1, mask, other=0)
    return (high.to(tl.uint32) << 24 | low.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _unpacked(rows, visible, size, BLOCK: tl.constexpr):
    """8-bit heads as fp32. `rows`, `visible` and the result are [tokens, *] or [tokens, 1, *]."""
    IS_MATRIX: tl.constexpr = len(rows.shape) == 2
    if IS_MATRIX:
        rows, visible = rows[:, :, None], visible[:, :, None]
    group = tl.arange(0, BLOCK // _GROUP)[None, :, None]
    column = group * _GROUP + tl.arange(0, _GROUP)[None, None, :]
    grid, has_grid = rows + size + group * _GRID_BYTES, visible & (group * _GROUP < size)
    codes = tl.load(rows + column, visible & (column < size), other=0).to(tl.float32)
    values = codes * _bfloat16_at(grid, has_grid) + _bfloat16_at(grid + 2, has_grid)
    values = tl.where(column < size, values, 0.0)
    if IS_MATRIX:
        return tl.reshape(values, (rows.shape[0], BLOCK))
    else:
        return tl.reshape(values, (rows.shape[0], 1, BLOCK))


@triton.jit
def _read(cache, token, visible, column, value_column):
    """The keys and values of the visible tokens, and zeros for the others."""
    key, key_stride, value, value_stride, _, _, size, value_size = cache
    key, value = key + token * key_stride, value + token * value_stride
    return read_heads(key, value, visible, column, value_column, size, value_size)


@triton.jit
def read_heads(key, value, visible, column, value_column, size, value_size):
    """`key` and `value` point at each token's row."""
    if key.dtype.element_ty == tl.uint8:
        keys = _unpacked(key, visible, size, column.numel)
        values = _unpacked(value, visible, value_size, value_column.numel)
    else:
        keys = tl.load(key + column, visible & (column < size), other=0.0)
        values = tl.load(value + value_column, visible & (value_column < value_size), other=0.0)
    return keys, values


@triton.jit
def _soft_capped(scores, cap):
    """`cap * tanh(scores / cap)`. Near zero the exponential form cancels, so a series serves."""
    x = scores / cap
    e, square = tl.exp(-2 * tl.abs(x)), x * x
    series = 1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    far = tl.where(scores < 0, -cap, cap) * (1 - e) / (1 + e)
    return tl.where(square < 1 / 36, scores * series, far)


@triton.jit
def _scored(products, scale, cap, visible, added):
    scores = products * scale
    if cap is not None:
        scores = _soft_capped(scores, cap)
    return tl.where(visible, scores + added, -float("inf"))


@triton.jit
def merge(row_max, total, sums):
    """Several softmaxes, along the first dimension, as one."""
    overall = tl.max(row_max, 0)
    shares = tl.exp(row_max - tl.expand_dims(overall, 0))
    return overall, tl.sum(total * shares, 0), tl.sum(sums * shares, 0)


@triton.jit
def empty_softmax(SHAPE: tl.constexpr, SUMS: tl.constexpr):
    row_max = tl.full(SHAPE, _NO_SCORE, tl.float32)
    return row_max, tl.zeros(SHAPE, tl.float32), tl.zeros(SUMS, tl.float32)


@triton.jit
def add_by_dots(row_max, total, sums, queries, keys, values, visible, added, scale, cap):
    """Adds a tile of tokens to the online softmax, by `tl.dot` in the queries' dtype."""
    q, k = operand(queries, queries.dtype), tl.trans(operand(keys, queries.dtype))
    scores = _scored(tl.dot(q, k, input_precision="ieee"), scale, cap, visible, added)
    new_max = tl.maximum(row_max, tl.max(scores, 1, keep_dims=True))
    rescale = tl.exp(row_max - new_max)
    weights = tl.exp(scores - new_max)
    total = total * rescale + tl.sum(weights, 1, keep_dims=True)
    rounded, factors = operand(weights, queries.dtype), operand(values, queries.dtype)
    sums = tl.dot(rounded, factors, sums * rescale, input_precision="ieee")
    if queries.dtype != tl.float32:  # a second product adds what rounding the weights left out
        sums = tl.dot(operand(weights - widen(rounded), queries.dtype), factors, sums)
    return new_max, total, sums


@triton.jit
def add_by_lanes(row_max, total, sums, q, keys, values, visible, added, scale, cap):
    """Each token's lane keeps softmaxes of its own, so that no warp waits for another."""
    scores = _scored(tl.sum(widen(keys) * q, 2, keep_dims=True), scale, cap, visible, added)
    new_max = tl.maximum(row_max, scores)
    rescale = tl.exp(row_max - new_max)
    weights = tl.exp(scores - new_max)
    return new_max, total * rescale + weights, sums * rescale + weights * widen(values)


@triton.jit
def add_sink(row_max, total, sums, sink, split):
    """One more score, which the first of the splits takes."""
    sink = tl.where(split == 0, sink, -float("inf"))
    new_max = tl.maximum(row_max, sink)
    rescale = tl.exp(row_max - new_max)
    return new_max, total * rescale + tl.exp(sink - new_max), sums * rescale


@triton.jit
def _by_dots(
    queries, cache, start, stop, step, scale, cap, TOKENS: tl.constexpr, WIDTH: tl.constexpr
):
    HEADS: tl.constexpr = queries.shape[0]
    column, value_column = tl.arange(0, queries.shape[1])[None, :], tl.arange(0, WIDTH)[None, :]
    row_max, total, sums = empty_softmax((HEADS, 1), (HEADS, WIDTH))
    for first in range(start, stop, step):
        token = first + tl.arange(0, TOKENS).to(tl.int64)
        visible, added = _visible_tokens(cache, token)
        keys, values = _read(cache, token[:, None], visible[:, None], column, value_column)
        row_max, total, sums = add_by_dots(
            row_max, total, sums, queries, keys, values, visible[None, :], added, scale, cap
        )
    return row_max, total, sums


@triton.jit
def _by_lanes(
    queries, cache, start, stop, step, scale, cap, TOKENS: tl.constexpr, WIDTH: tl.constexpr
):
    HEADS: tl.constexpr = queries.shape[0]
    BLOCK: tl.constexpr = queries.shape[1]
    q, column = widen(queries)[None, :, :], tl.arange(0, BLOCK)[None, None, :]
    value_column = tl.arange(0, WIDTH)[None, None, :]
    row_max, total, sums = empty_softmax((TOKENS, HEADS, 1), (TOKENS, HEADS, WIDTH))
    for first in range(start, stop, step):
        token = first + tl.arange(0, TOKENS).to(tl.int64)[:, None, None]
        visible, added = _visible_tokens(cache, token)
        keys, values = _read(cache, token, visible, column, value_column)
        row_max, total, sums = add_by_lanes(
            row_max, total, sums, q, keys, values, visible, added, scale, cap
        )
    return merge(row_max, total, sums)


@triton.jit
def _finish(y, total, sums, mask):
    store(y, sums / tl.where(total == 0, 1.0, total), mask)


@triton.jit
def store_output(row_max, total, sums, y, partials, statistics, row, exists, size, split, splits):
    """Writes these rows of the result, or one split's part of them for `join_splits`."""
    column = tl.arange(0, sums.shape[1])[None, :]
    if partials is None:
        _finish(y + row * size + column, total, sums, exists & (column < size))
    else:
        part = row * splits + split
        tl.store(partials + part * size + column, sums, exists & (column < size))
        tl.store(statistics + 2 * part, row_max, exists)
        tl.store(statistics + 2 * part + 1, total, exists)


@triton.jit(do_not_specialize=["mask_stride", "sink_count", "tokens", "splits"])
def attend(
    query,
    key,
    value,
    key_strides,
    value_strides,
    mask,
    mask_stride,
    sinks,
    sink_count,
    y,
    partials,
    statistics,
    kv_heads,
    group_size,
    tokens,
    size,
    value_size,
    splits,
    scale,
    cap,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    TENSOR_CORES: tl.constexpr,
):
    """One split of a KV head's tokens, read once for up to HEADS query heads of its group."""
    head_tiles = (group_size + HEADS - 1) // HEADS
    in_group = program() % head_tiles * HEADS + tl.arange(0, HEADS)[:, None]
    split = program() // head_tiles % splits
    cache = program() // head_tiles // splits
    sequence, kv_head = cache // kv_heads, cache % kv_heads
    row, column = cache * group_size + in_group, tl.arange(0, BLOCK)[None, :]
    is_own = (in_group < group_size) & (column < size)
    key += sequence * key_strides[0] + kv_head * key_strides[1]
    value += sequence * value_strides[0] + kv_head * value_strides[1]
    if mask is not None:
        mask += sequence * mask_stride
    queries = tl.load(query + row * size + column, is_own, other=0.0)
    source = (key, key_strides[2], value, value_strides[2], mask, tokens, size, value_size)
    start, step = split * TOKENS, splits * TOKENS
    if TENSOR_CORES:
        row_max, total, sums = _by_dots(
            queries, source, start, tokens, step, scale, cap, TOKENS, WIDTH
        )
    else:
        row_max, total, sums = _by_lanes(
            queries, source, start, tokens, step, scale, cap, TOKENS, WIDTH
        )
    if sinks is not None:
        sink = load(sinks + row % sink_count, in_group < group_size)
        row_max, total, sums = add_sink(row_max, total, sums, sink, split)
    exists = in_group < group_size
    store_output(
        row_max, total, sums, y, partials, statistics, row, exists, value_size, split, splits
    )


@triton.jit(do_not_specialize=["splits"])
def join_splits(y, partials, statistics, size, splits, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    split = tl.arange(0, SPLITS)[:, None]
    part = program() * splits + split
    column = tl.arange(0, BLOCK)
    row_max = tl.load(statistics + 2 * part, split < splits, other=_NO_SCORE)
    total = load(statistics + 2 * part + 1, split < splits)
    sums = load(partials + part * size + column, (split < splits) & (column < size))
    _, total, sums = merge(row_max, total, sums)
    _finish(y + program() * size + column, total, sums, column < size)


@triton.jit
def _rounded_up(values):
    """The bits of the next bf16 that is no smaller in magnitude, as those of an fp32."""
    return ((values.to(tl.int32, bitcast=True) & 0x7FFFFFFF) + 0xFFFF) >> 16 << 16


@triton.jit(do_not_specialize=["count"])
def pack_heads(x, x_stride, y, count, groups, size, TILE: tl.constexpr):
    """TILE of the `count` groups, step for step as in narrow.py."""
    number = program() * TILE + tl.arange(0, TILE)[:, None]
    row, group = number // groups, number % groups
    column = group * _GROUP + tl.arange(0, _GROUP)[None, :]
    exists = (number < count) & (column < size)
    values = load(x + row * x_stride + column, exists)
    # A GPU's minimum and maximum pass over a NaN, so it goes in as an infinity.
    values = tl.where(tl.abs(values) < _INFINITY, values, _INFINITY)
    depth = _rounded_up(tl.minimum(tl.min(values, 1, keep_dims=True), 0.0))
    shifted = values + depth.to(tl.float32, bitcast=True)
    span = tl.maximum(tl.max(shifted, 1, keep_dims=True), depth.to(tl.float32, bitcast=True))
    step = _rounded_up(tl.maximum(span * (1 / 255), _MIN_STEP))
    is_finite = span < _INFINITY
    codes = tl.minimum(tl.div_rn(shifted, step.to(tl.float32, bitcast=True)), 255.0)
    codes = (tl.where(is_finite, codes, 0.0) + _ROUNDER).to(tl.int32, bitcast=True)
    y += row * (size + groups * _GRID_BYTES)
    tl.store(y + column, codes.to(tl.uint8), exists)
    byte = tl.arange(0, _GRID_BYTES)[None, :]
    grid = tl.where(is_finite, depth | step >> 16, 0x7FC0) >> 8 * byte
    grid = tl.where(byte == 3, grid | 128, grid)  # the offset's sign
    tl.store(y + size + group * _GRID_BYTES + byte, grid.to(tl.uint8), number < count)
