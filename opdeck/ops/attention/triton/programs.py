"""Attention's programs. One keeps a running softmax for each of its heads: the best score, the sum
of weights and the weighted values. Where several share the tokens, a further one joins theirs.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import load, operand, program, store, widen
from opdeck.ops.attention import narrow

_NO_SCORE = tl.constexpr(-3e38)  # finite, since -inf less -inf is NaN
_MASKED = tl.constexpr(-3.38e38)  # a mask that is added holds its type's lowest value
_GROUP, _GRID_BYTES = tl.constexpr(narrow.GROUP), tl.constexpr(narrow.GRID_BYTES)
_LEAST_STEP, _INFINITY = tl.constexpr(narrow.LEAST_STEP), tl.constexpr(float("inf"))
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves no bits below one


@triton.jit
def _counts(cache, token):
    """Which tokens count, and what a mask that is no bool adds to their scores."""
    _, _, _, _, mask, tokens, _, _ = cache
    counts, added = token < tokens, 0.0
    if mask is not None:
        entries = tl.load(mask + token, counts, other=0)
        if entries.dtype.is_floating():
            added = widen(entries)
            counts &= ~(added <= (-65504.0 if entries.dtype == tl.float16 else _MASKED))
        else:
            counts &= entries != 0
    return counts, added


@triton.jit
def _bfloat16_at(pointers, mask):
    """From two bytes, since a row may start anywhere."""
    low, high = tl.load(pointers, mask, other=0), tl.load(pointers + 1, mask, other=0)
    return (high.to(tl.uint32) << 24 | low.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _unpacked(rows, counts, size, BLOCK: tl.constexpr):
    """8-bit heads as fp32. `rows`, `counts` and the result are [tokens, *] or [tokens, 1, *]."""
    IS_MATRIX: tl.constexpr = len(rows.shape) == 2
    if IS_MATRIX:
        rows, counts = rows[:, :, None], counts[:, :, None]
    group = tl.arange(0, BLOCK // _GROUP)[None, :, None]
    column = group * _GROUP + tl.arange(0, _GROUP)[None, None, :]
    grid, has_grid = rows + size + group * _GRID_BYTES, counts & (group * _GROUP < size)
    codes = tl.load(rows + column, counts & (column < size), other=0).to(tl.float32)
    values = codes * _bfloat16_at(grid, has_grid) + _bfloat16_at(grid + 2, has_grid)
    values = tl.where(column < size, values, 0.0)
    if IS_MATRIX:
        return tl.reshape(values, (rows.shape[0], BLOCK))
    else:
        return tl.reshape(values, (rows.shape[0], 1, BLOCK))


@triton.jit
def _read(cache, token, counts, column, value_column):
    """The keys and values of those tokens that count, and zeros for the others."""
    key, key_stride, value, value_stride, _, _, size, value_size = cache
    key, value = key + token * key_stride, value + token * value_stride
    return read_heads(key, value, counts, column, value_column, size, value_size)


@triton.jit
def read_heads(key, value, counts, column, value_column, size, value_size):
    """`key` and `value` point at each token's row."""
    if key.dtype.element_ty == tl.uint8:
        keys = _unpacked(key, counts, size, column.numel)
        values = _unpacked(value, counts, value_size, value_column.numel)
    else:
        keys = tl.load(key + column, counts & (column < size), other=0.0)
        values = tl.load(value + value_column, counts & (value_column < value_size), other=0.0)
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
def _scored(products, scale, cap, counts, added):
    scores = products * scale
    if cap is not None:
        scores = _soft_capped(scores, cap)
    return tl.where(counts, scores + added, -float("inf"))


@triton.jit
def merge(best, total, sums):
    """Several softmaxes, along the first dimension, as one."""
    overall = tl.max(best, 0)
    shares = tl.exp(best - tl.expand_dims(overall, 0))
    return overall, tl.sum(total * shares, 0), tl.sum(sums * shares, 0)


@triton.jit
def no_softmax(SHAPE: tl.constexpr, SUMS: tl.constexpr):
    best = tl.full(SHAPE, _NO_SCORE, tl.float32)
    return best, tl.zeros(SHAPE, tl.float32), tl.zeros(SUMS, tl.float32)


@triton.jit
def add_by_dots(best, total, sums, queries, keys, values, counts, added, scale, cap):
    """The softmax with some more tokens. The products are in the queries' dtype."""
    asked, known = operand(queries, queries.dtype), tl.trans(operand(keys, queries.dtype))
    scores = _scored(tl.dot(asked, known, input_precision="ieee"), scale, cap, counts, added)
    better = tl.maximum(best, tl.max(scores, 1, keep_dims=True))
    fading = tl.exp(best - better)
    weights = tl.exp(scores - better)
    total = total * fading + tl.sum(weights, 1, keep_dims=True)
    rounded, factors = operand(weights, queries.dtype), operand(values, queries.dtype)
    sums = tl.dot(rounded, factors, sums * fading, input_precision="ieee")
    if queries.dtype != tl.float32:  # a second product adds what rounding the weights left out
        sums = tl.dot(operand(weights - widen(rounded), queries.dtype), factors, sums)
    return better, total, sums


@triton.jit
def add_by_lanes(best, total, sums, asked, keys, values, counts, added, scale, cap):
    """Each token's lane keeps softmaxes of its own, so that no warp waits for another."""
    scores = _scored(tl.sum(widen(keys) * asked, 2, keep_dims=True), scale, cap, counts, added)
    better = tl.maximum(best, scores)
    fading = tl.exp(best - better)
    weights = tl.exp(scores - better)
    return better, total * fading + weights, sums * fading + weights * widen(values)


@triton.jit
def add_sink(best, total, sums, sink, split):
    """One more score, which the first of the splits takes."""
    sink = tl.where(split == 0, sink, -float("inf"))
    better = tl.maximum(best, sink)
    fading = tl.exp(best - better)
    return better, total * fading + tl.exp(sink - better), sums * fading


@triton.jit
def _by_dots(
    queries, cache, start, stop, step, scale, cap, TOKENS: tl.constexpr, WIDTH: tl.constexpr
):
    HEADS: tl.constexpr = queries.shape[0]
    column, value_column = tl.arange(0, queries.shape[1])[None, :], tl.arange(0, WIDTH)[None, :]
    best, total, sums = no_softmax((HEADS, 1), (HEADS, WIDTH))
    for first in range(start, stop, step):
        token = first + tl.arange(0, TOKENS).to(tl.int64)
        counts, added = _counts(cache, token)
        keys, values = _read(cache, token[:, None], counts[:, None], column, value_column)
        best, total, sums = add_by_dots(
            best, total, sums, queries, keys, values, counts[None, :], added, scale, cap
        )
    return best, total, sums


@triton.jit
def _by_lanes(
    queries, cache, start, stop, step, scale, cap, TOKENS: tl.constexpr, WIDTH: tl.constexpr
):
    HEADS: tl.constexpr = queries.shape[0]
    BLOCK: tl.constexpr = queries.shape[1]
    asked, column = widen(queries)[None, :, :], tl.arange(0, BLOCK)[None, None, :]
    value_column = tl.arange(0, WIDTH)[None, None, :]
    best, total, sums = no_softmax((TOKENS, HEADS, 1), (TOKENS, HEADS, WIDTH))
    for first in range(start, stop, step):
        token = first + tl.arange(0, TOKENS).to(tl.int64)[:, None, None]
        counts, added = _counts(cache, token)
        keys, values = _read(cache, token, counts, column, value_column)
        best, total, sums = add_by_lanes(
            best, total, sums, asked, keys, values, counts, added, scale, cap
        )
    return merge(best, total, sums)


@triton.jit
def _finish(y, total, sums, mask):
    store(y, sums / tl.where(total == 0, 1.0, total), mask)


@triton.jit
def hand_in(best, total, sums, y, partials, statistics, row, exists, size, split, splits):
    """Writes these rows of the result, or one split's part of them for `join_splits`."""
    column = tl.arange(0, sums.shape[1])[None, :]
    if partials is None:
        _finish(y + row * size + column, total, sums, exists & (column < size))
    else:
        part = row * splits + split
        tl.store(partials + part * size + column, sums, exists & (column < size))
        tl.store(statistics + 2 * part, best, exists)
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
    sharers,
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
    """A share of one KV head's tokens, read once for up to HEADS of the heads that share it."""
    head_tiles = (sharers + HEADS - 1) // HEADS
    sharer = program() % head_tiles * HEADS + tl.arange(0, HEADS)[:, None]
    split = program() // head_tiles % splits
    cache = program() // head_tiles // splits
    sequence, kv_head = cache // kv_heads, cache % kv_heads
    row, column = cache * sharers + sharer, tl.arange(0, BLOCK)[None, :]
    is_own = (sharer < sharers) & (column < size)
    key += sequence * key_strides[0] + kv_head * key_strides[1]
    value += sequence * value_strides[0] + kv_head * value_strides[1]
    if mask is not None:
        mask += sequence * mask_stride
    queries = tl.load(query + row * size + column, is_own, other=0.0)
    source = (key, key_strides[2], value, value_strides[2], mask, tokens, size, value_size)
    start, step = split * TOKENS, splits * TOKENS
    if TENSOR_CORES:
        best, total, sums = _by_dots(
            queries, source, start, tokens, step, scale, cap, TOKENS, WIDTH
        )
    else:
        best, total, sums = _by_lanes(
            queries, source, start, tokens, step, scale, cap, TOKENS, WIDTH
        )
    if sinks is not None:
        sink = load(sinks + row % sink_count, sharer < sharers)
        best, total, sums = add_sink(best, total, sums, sink, split)
    exists = sharer < sharers
    hand_in(best, total, sums, y, partials, statistics, row, exists, value_size, split, splits)


@triton.jit(do_not_specialize=["splits"])
def join_splits(y, partials, statistics, size, splits, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    split = tl.arange(0, SPLITS)[:, None]
    part = program() * splits + split
    column = tl.arange(0, BLOCK)
    best = tl.load(statistics + 2 * part, split < splits, other=_NO_SCORE)
    total = load(statistics + 2 * part + 1, split < splits)
    sums = load(partials + part * size + column, (split < splits) & (column < size))
    _, total, sums = merge(best, total, sums)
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
    step = _rounded_up(tl.maximum(span * (1 / 255), _LEAST_STEP))
    is_sound = span < _INFINITY
    codes = tl.minimum(tl.div_rn(shifted, step.to(tl.float32, bitcast=True)), 255.0)
    codes = (tl.where(is_sound, codes, 0.0) + _ROUNDER).to(tl.int32, bitcast=True)
    y += row * (size + groups * _GRID_BYTES)
    tl.store(y + column, codes.to(tl.uint8), exists)
    byte = tl.arange(0, _GRID_BYTES)[None, :]
    grid = tl.where(is_sound, depth | step >> 16, 0x7FC0) >> 8 * byte
    grid = tl.where(byte == 3, grid | 128, grid)  # the offset's sign
    tl.store(y + size + group * _GRID_BYTES + byte, grid.to(tl.uint8), number < count)
