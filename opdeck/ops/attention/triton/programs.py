"""Attention's programs. Each of LANES lanes keeps a softmax of its own over the tokens that it is
dealt: its best score, its sum of weights and its weighted values. They are merged at the end.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import load, program, store

_NO_SCORE = tl.constexpr(-3e38)  # finite, since -inf less -inf is NaN


@triton.jit
def _merge(best, total, sums):
    overall = tl.max(best, 0, keep_dims=True)
    shares = tl.exp(best - overall)
    total = tl.sum(total * shares, 0, keep_dims=True)
    return overall, total, tl.sum(sums * shares, 0, keep_dims=True)


@triton.jit
def _finish(y, total, sums, column, size):
    store(y + column, sums / tl.where(total == 0, 1.0, total), column < size)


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
    heads,
    heads_per_key,
    tokens,
    size,
    splits,
    scale,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One head's share of the tokens. Heads with one key run side by side and share the cache."""
    head = program() % heads
    split = program() // heads % splits
    sequence = program() // heads // splits
    row = sequence * heads + head
    column = tl.arange(0, BLOCK)[None, :]
    key += sequence * key_strides[0] + head // heads_per_key * key_strides[1]
    value += sequence * value_strides[0] + head // heads_per_key * value_strides[1]
    asked = load(query + row * size + column, column < size)
    best = tl.full((LANES, 1), _NO_SCORE, tl.float32)
    total = tl.zeros((LANES, 1), tl.float32)
    sums = tl.zeros((LANES, BLOCK), tl.float32)
    for first in range(split * LANES, tokens, splits * LANES):
        token = first + tl.arange(0, LANES).to(tl.int64)[:, None]
        counts = token < tokens
        if mask is not None:
            counts &= tl.load(mask + sequence * mask_stride + token, counts, other=0) != 0
        keys = load(key + token * key_strides[2] + column, counts & (column < size))
        values = load(value + token * value_strides[2] + column, counts & (column < size))
        scores = tl.where(counts, tl.sum(keys * asked, 1, keep_dims=True) * scale, -float("inf"))
        better = tl.maximum(best, scores)
        fading = tl.exp(best - better)
        weights = tl.exp(scores - better)
        total = total * fading + weights
        sums = sums * fading + weights * values
        best = better
    best, total, sums = _merge(best, total, sums)
    if partials is None:
        _finish(y + row * size, total, sums, column, size)
    else:
        part = row * splits + split
        tl.store(partials + part * size + column, sums, column < size)
        pair = tl.arange(0, 2)[None, :]
        tl.store(statistics + 2 * part + pair, tl.where(pair == 0, best, total))


@triton.jit(do_not_specialize=["splits"])
def join_splits(y, partials, statistics, size, splits, LANES: tl.constexpr, BLOCK: tl.constexpr):
    split = tl.arange(0, LANES)[:, None]
    part = program() * splits + split
    column = tl.arange(0, BLOCK)[None, :]
    best = tl.load(statistics + 2 * part, split < splits, other=_NO_SCORE)
    total = load(statistics + 2 * part + 1, split < splits)
    sums = load(partials + part * size + column, (split < splits) & (column < size))
    _, total, sums = _merge(best, total, sums)
    _finish(y + program() * size, total, sums, column, size)
