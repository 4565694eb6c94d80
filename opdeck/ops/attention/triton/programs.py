"""Attention's programs. One keeps a running softmax for each of its heads: the best score, the sum
of weights and the weighted values. Where several share the tokens, a further one joins theirs.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import load, operand, program, store, widen

_NO_SCORE = tl.constexpr(-3e38)  # finite, since -inf less -inf is NaN


@triton.jit
def _scores(queries, keys, TENSOR_CORES: tl.constexpr):
    if TENSOR_CORES:
        return tl.dot(operand(queries, keys.dtype), tl.trans(operand(keys, keys.dtype)))
    else:
        return tl.sum(widen(queries)[:, None, :] * widen(keys)[None, :, :], 2)


@triton.jit
def _add_weighted(sums, weights, values, TENSOR_CORES: tl.constexpr):
    if TENSOR_CORES:
        # A second product adds what rounding the weights left out. Memory bounds the time anyway.
        rounded = operand(weights, values.dtype)
        rest = operand(weights - widen(rounded), values.dtype)
        factors = operand(values, values.dtype)
        return tl.dot(rest, factors, tl.dot(rounded, factors, sums))
    else:
        # With the tokens in the middle, Triton would make this a product in TF32.
        return sums + tl.sum(tl.trans(weights)[:, :, None] * widen(values)[:, None, :], 0)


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
    queries = tl.load(query + row * size + column, is_own, other=0.0)
    best = tl.full((HEADS, 1), _NO_SCORE, tl.float32)
    total = tl.zeros((HEADS, 1), tl.float32)
    sums = tl.zeros((HEADS, BLOCK), tl.float32)
    for first in range(split * TOKENS, tokens, splits * TOKENS):
        token = first + tl.arange(0, TOKENS).to(tl.int64)
        counts = token < tokens
        if mask is not None:
            counts &= tl.load(mask + sequence * mask_stride + token, counts, other=0) != 0
        is_read = counts[:, None] & (column < size)
        keys = tl.load(key + token[:, None] * key_strides[2] + column, is_read, other=0.0)
        values = tl.load(value + token[:, None] * value_strides[2] + column, is_read, other=0.0)
        scores = _scores(queries, keys, TENSOR_CORES) * scale
        scores = tl.where(counts[None, :], scores, -float("inf"))
        better = tl.maximum(best, tl.max(scores, 1, keep_dims=True))
        fading = tl.exp(best - better)
        weights = tl.exp(scores - better)
        total = total * fading + tl.sum(weights, 1, keep_dims=True)
        sums = _add_weighted(sums * fading, weights, values, TENSOR_CORES)
        best = better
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
    column = tl.arange(0, BLOCK)[None, :]
    best = tl.load(statistics + 2 * part, split < splits, other=_NO_SCORE)
    shares = tl.exp(best - tl.max(best, 0, keep_dims=True))
    total = tl.sum(load(statistics + 2 * part + 1, split < splits) * shares, 0, keep_dims=True)
    sums = load(partials + part * size + column, (split < splits) & (column < size))
    sums = tl.sum(sums * shares, 0, keep_dims=True)
    _finish(y + program() * size + column, total, sums, column < size)
