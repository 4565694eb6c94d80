"""Attention's programs. One keeps a running softmax for each of its heads: the best score, the sum
of weights and the weighted values. Where several share the tokens, a further one joins theirs.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import load, operand, program, store, widen

_NO_SCORE = tl.constexpr(-3e38)  # finite, since -inf less -inf is NaN


@triton.jit
def _counts(cache, token):
    _, _, _, _, mask, tokens, _ = cache
    counts = token < tokens
    if mask is not None:
        counts &= tl.load(mask + token, counts, other=0) != 0
    return counts


@triton.jit
def _read(cache, token, counts, column):
    """The keys and values of those tokens that count, and zeros for the others."""
    key, key_stride, value, value_stride, _, _, size = cache
    keys = tl.load(key + token * key_stride + column, counts & (column < size), other=0.0)
    return keys, tl.load(value + token * value_stride + column, counts & (column < size), other=0.0)


@triton.jit
def _merge(best, total, sums):
    """Several softmaxes, along the first dimension, as one."""
    overall = tl.max(best, 0)
    shares = tl.exp(best - tl.expand_dims(overall, 0))
    return overall, tl.sum(total * shares, 0), tl.sum(sums * shares, 0)


@triton.jit
def _by_dots(queries, cache, start, stop, step, scale, TOKENS: tl.constexpr):
    HEADS: tl.constexpr = queries.shape[0]
    DTYPE: tl.constexpr = queries.dtype
    column = tl.arange(0, queries.shape[1])[None, :]
    best = tl.full((HEADS, 1), _NO_SCORE, tl.float32)
    total = tl.zeros((HEADS, 1), tl.float32)
    sums = tl.zeros(queries.shape, tl.float32)
    for first in range(start, stop, step):
        token = first + tl.arange(0, TOKENS).to(tl.int64)
        counts = _counts(cache, token)
        keys, values = _read(cache, token[:, None], counts[:, None], column)
        scores = tl.dot(operand(queries, DTYPE), tl.trans(operand(keys, DTYPE))) * scale
        scores = tl.where(counts[None, :], scores, -float("inf"))
        better = tl.maximum(best, tl.max(scores, 1, keep_dims=True))
        fading = tl.exp(best - better)
        weights = tl.exp(scores - better)
        total = total * fading + tl.sum(weights, 1, keep_dims=True)
        # A second product adds what rounding the weights left out. Memory bounds the time anyway.
        rounded, factors = operand(weights, DTYPE), operand(values, DTYPE)
        sums = tl.dot(rounded, factors, sums * fading)
        sums = tl.dot(operand(weights - widen(rounded), DTYPE), factors, sums)
        best = better
    return best, total, sums


@triton.jit
def _by_lanes(queries, cache, start, stop, step, scale, TOKENS: tl.constexpr):
    """Each of TOKENS lanes keeps softmaxes of its own, so that no warp waits for another."""
    HEADS: tl.constexpr = queries.shape[0]
    BLOCK: tl.constexpr = queries.shape[1]
    asked, column = widen(queries)[None, :, :], tl.arange(0, BLOCK)[None, None, :]
    best = tl.full((TOKENS, HEADS, 1), _NO_SCORE, tl.float32)
    total = tl.zeros((TOKENS, HEADS, 1), tl.float32)
    sums = tl.zeros((TOKENS, HEADS, BLOCK), tl.float32)
    for first in range(start, stop, step):
        token = first + tl.arange(0, TOKENS).to(tl.int64)[:, None, None]
        counts = _counts(cache, token)
        keys, values = _read(cache, token, counts, column)
        scores = tl.sum(widen(keys) * asked, 2, keep_dims=True) * scale
        scores = tl.where(counts, scores, -float("inf"))
        better = tl.maximum(best, scores)
        fading = tl.exp(best - better)
        weights = tl.exp(scores - better)
        total = total * fading + weights
        sums = sums * fading + weights * widen(values)
        best = better
    return _merge(best, total, sums)


@triton.jit
def _finish(y, total, sums, mask):
    store(y, sums / tl.where(total == 0, 1.0, total), mask)


@triton.jit(do_not_specialize=["mask_stride", "tokens", "splits"])
def attend(
    query,
    key,
    value,
    key_strides,
    value_strides,
    mask,
    mask_stride,
    y,
    partials,
    statistics,
    kv_heads,
    sharers,
    tokens,
    size,
    splits,
    scale,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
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
    source = (key, key_strides[2], value, value_strides[2], mask, tokens, size)
    start, step = split * TOKENS, splits * TOKENS
    if TENSOR_CORES:
        best, total, sums = _by_dots(queries, source, start, tokens, step, scale, TOKENS)
    else:
        best, total, sums = _by_lanes(queries, source, start, tokens, step, scale, TOKENS)
    if partials is None:
        _finish(y + row * size + column, total, sums, is_own)
    else:
        part = row * splits + split
        tl.store(partials + part * size + column, sums, is_own)
        tl.store(statistics + 2 * part, best, sharer < sharers)
        tl.store(statistics + 2 * part + 1, total, sharer < sharers)


@triton.jit(do_not_specialize=["splits"])
def join_splits(y, partials, statistics, size, splits, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    split = tl.arange(0, SPLITS)[:, None]
    part = program() * splits + split
    column = tl.arange(0, BLOCK)
    best = tl.load(statistics + 2 * part, split < splits, other=_NO_SCORE)
    total = load(statistics + 2 * part + 1, split < splits)
    sums = load(partials + part * size + column, (split < splits) & (column < size))
    _, total, sums = _merge(best, total, sums)
    _finish(y + program() * size + column, total, sums, column < size)
