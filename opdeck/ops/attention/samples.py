"""The inputs on which every attention kernel is checked."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES, HALF_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal, scaled_rows, strided

from .narrow import STORED_TYPES, pack_heads


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    for kinds in ((_one_token, _many_tokens), (_with_sinks,), (_narrow,)):
        for dtype, kind in product(FLOAT_TYPES, kinds):
            # Flash attention, like torch's own, rounds the softmax's weights to a 16-bit dtype.
            allowed = torch.finfo(dtype).eps if dtype in HALF_TYPES else 0.0
            for sample in kind(generator, dtype, quick):
                yield replace(sample, outside_rtol=allowed)
    for dtype in FLOAT_TYPES:
        yield from _packing(generator, dtype, quick)


def _one_token(generator: torch.Generator, dtype: torch.dtype, quick: bool) -> Iterator[Sample]:
    def sample(case: tuple[int, ...], masks: int, scale: float) -> Sample:
        batch, heads, kv_heads, tokens, size = case
        query = normal(generator, batch, heads, 1, size, dtype=dtype)
        key = normal(generator, batch, kv_heads, tokens, size, dtype=dtype)
        value = _values(generator, batch, kv_heads, tokens, size, dtype)
        mask = normal(generator, masks, 1, 1, tokens, dtype=dtype) > 0
        mask[..., -1:] = True  # or a kernel could skip the last token
        mask[1:2] = False
        args = (query, key, value, mask if masks else None, scale)
        return Sample("decode_attention", args, f"{list(key.shape)} {dtype}, {masks} masks")

    ragged, aligned = (3, 9, 3, 83, 71), (1, 4, 2, 300, 64)
    masked = sample(ragged, 3, 0.2)
    yield strided(masked) if dtype is torch.float16 else masked
    # With the second scale, the scores overflow exp unless their greatest is taken off first.
    yield sample(aligned, 0, 4.0) if dtype is torch.bfloat16 else sample(aligned, 1, 0.125)
    if quick:
        return
    for case in (ragged, aligned, (3, 1, 1, 1, 1), (0, 2, 1, 3, 8), (1, 2, 2, 0, 8)):
        yield sample(case, 0, 2.0)
        yield sample(case, min(case[0], 1), 0.2)
    yield sample((3, 1, 1, 1, 1), 3, 0.2)
    if dtype is torch.float32:  # a kernel splits so many tokens, and joins the parts
        yield sample((1, 2, 1, 1100, 16), 1, 0.2)


def _many_tokens(generator: torch.Generator, dtype: torch.dtype, quick: bool) -> Iterator[Sample]:
    cases = [(3, 3, 3, 19, 83, 71, 67), (1, 4, 2, 41, 90, 64, 64)]
    if not quick:
        cases += [(2, 6, 2, 7, 19, 70, 38), (1, 3, 1, 9, 20, 64, 64), (1, 1, 1, 131, 259, 8, 8)]
        cases += [(1, 2, 2, 5, 3, 1, 130), (2, 2, 1, 0, 3, 8, 8), (1, 2, 2, 3, 0, 8, 8)]
    for number, (batch, heads, kv_heads, length, tokens, size, value_size) in enumerate(cases):
        query = normal(generator, batch, length, heads, size, dtype=dtype).transpose(1, 2)
        key = normal(generator, batch, kv_heads, tokens, size, dtype=dtype)
        value = _values(generator, batch, kv_heads, tokens, value_size, dtype)
        # The mask and the bias broadcast over other dimensions in each dtype.
        whole = (batch, heads, length, tokens)
        mask_shape = whole if dtype is torch.float32 else (batch, 1, length, tokens)
        bias_shape = whole if dtype is torch.bfloat16 else (1, heads, 1, tokens)
        mask = normal(generator, *mask_shape, dtype=dtype) > -0.5
        mask[:, :, :1], mask[..., : tokens // 2] = False, False
        bias = normal(generator, *bias_shape, dtype=dtype)
        bias[..., -6:-4] = -torch.inf
        window, softcap = length // 2 + 2, 3.0 if batch > 1 else 5.0
        limited = [
            ("causal, windowed", None, None, 0.1, True, window, 0.0),
            ("causal, masked", mask, None, 0.1, True, 0, 0.0),
            ("windowed, biased", None, bias, 0.1, False, window, 0.0),
        ]
        for label, *options in (
            ("masked, biased, capped", mask, bias, 0.2, False, 0, softcap),
            limited[(number + FLOAT_TYPES.index(dtype)) % 3],  # each dtype gets all three
            *([] if quick else [("plain", None, None, 1.0, False, 0, 0.0)]),
        ):
            label = f"{list(query.shape)} {dtype}, {label}"
            sample = Sample("attention", (query, key, value, *options), label)
            yield strided(sample) if (batch, dtype) == (3, torch.float16) else sample


def _with_sinks(generator: torch.Generator, dtype: torch.dtype, quick: bool) -> Iterator[Sample]:
    """Also with values of another size than the keys', a cap, and a mask that is added."""
    is_wide = dtype is torch.float32
    cases = [(3, 3, 3, 19, 83, 71, 67) if is_wide else (2, 4, 2, 3, 70, 24, 40)]
    if is_wide and not quick:  # a kernel splits so many tokens
        cases += [(1, 2, 1, 1, 1100, 16, 8), (1, 2, 2, 3, 0, 8, 8)]
    for batch, heads, kv_heads, length, tokens, size, value_size in cases:
        query = normal(generator, batch, heads, length, size, dtype=dtype)
        key = normal(generator, batch, kv_heads, tokens, size, dtype=dtype)
        value = _values(generator, batch, kv_heads, tokens, value_size, dtype)
        sinks = 2 + normal(generator, batch, heads, length, dtype=dtype)
        sinks[0, 0] = 100  # it overflows exp unless it counts towards the greatest score
        last, by_head = sinks[:, :, -1:], sinks[0, :, 0].float()
        by_score = (batch, heads if is_wide else 1, length, tokens)
        bias = normal(generator, *by_score, dtype=dtype)
        bias[..., :33] = bias[1:2, ..., -17:] = torch.finfo(dtype).min
        mask = normal(generator, *by_score, dtype=dtype) > -0.5
        token, added, seen = (query[:, :, -1:], key, value), bias[:, :1, -1:], mask[:, :1, -1:]
        options, adjustments = {
            torch.float32: ((mask, bias, 0.3, False, 0, 4.0, sinks), (added, 0.3, 4.0, last)),
            torch.bfloat16: ((None, bias, 0.2, True, 9, 3.0, sinks), (None, 0.2, 3.0, None)),
            torch.float16: ((mask, None, 0.3, True, 0, 0.0, by_head), (seen, 0.3, 0.0, by_head)),
        }[dtype]
        label = f"{list(value.shape)} {dtype}"
        for sample in (
            Sample("attention_with_sinks", (query, key, value, *options), label),
            Sample("adjusted_decode_attention", (*token, *adjustments), label),
        ):
            yield sample if is_wide else strided(sample)
        if not quick:
            yield Sample("decode_attention", (*token, seen, 0.3), label)
            yield Sample("adjusted_decode_attention", (*token, added, 0.3, 0.0, last), label)


def _narrow(generator: torch.Generator, dtype: torch.dtype, quick: bool) -> Iterator[Sample]:
    """The quick ones are 8 bits under each dtype, and both 16-bit types under fp32."""
    is_wide = dtype is torch.float32
    for stored in STORED_TYPES if is_wide or not quick else (torch.uint8,):
        is_main = is_wide and stored is torch.uint8
        cases = [(3, 3, 3, 19, 83, 71, 67) if is_main else (1, 4, 2, 3, 70, 64, 96)]
        if is_wide and not quick:  # a kernel splits so many tokens
            cases += [(1, 2, 1, 1, 1100, 16, 8), (1, 2, 2, 3, 0, 8, 8), (2, 2, 1, 9, 5, 33, 1)]
        for batch, heads, kv_heads, length, tokens, size, value_size in cases:
            query = normal(generator, batch, heads, length, size, dtype=dtype)
            key = normal(generator, batch, kv_heads, tokens, size, dtype=torch.float32)
            value = _values(generator, batch, kv_heads, tokens, value_size, torch.float32)
            cache = [pack_heads(t) if stored is torch.uint8 else t.to(stored) for t in (key, value)]
            mask = normal(generator, batch, heads, length, tokens, dtype=dtype) > -0.5
            bias = normal(generator, batch, heads, length, tokens, dtype=dtype)
            sinks = 2 + normal(generator, batch, heads, length, dtype=dtype)
            mask[..., -1:] = True  # or a kernel could skip the last token
            seen, added, last = mask[:, :1, -1:], bias[:, :1, -1:], sinks[:, :, -1:]
            options: tuple[tuple[object, ...], ...]
            if is_main:
                options = (mask, bias, 0.3, False, 0, 4.0, sinks), (added, 0.3, 4.0, last)
            elif is_wide:
                options = (None, None, 0.2, True, 9, 0.0, None), (seen, 0.2, 0.0, None)
            else:
                options = (mask, None, 0.1, True, 0, 3.0, None), (None, 0.1, 3.0, None)
            label = f"{list(value.shape)} {dtype} on {stored}"
            for sample in (
                Sample("narrow_attention", (query, *cache, *options[0]), label),
                Sample("narrow_decode_attention", (query[:, :, -1:], *cache, *options[1]), label),
            ):
                yield strided(sample) if is_main else sample


def _packing(generator: torch.Generator, dtype: torch.dtype, quick: bool) -> Iterator[Sample]:
    shapes = [(3, 3, 19, 71), (67, 64)]
    for shape in shapes if quick else [*shapes, (1,), (3, 0), (0, 8), (2, 300)]:
        x = scaled_rows(generator, *shape, dtype=dtype)
        if shape == (67, 64):
            x[0], x[1], x[2] = 0, x[1].abs(), -x[2].abs()
            x[3, 5], x[4, 40], x[5, 31] = torch.nan, torch.inf, -torch.inf
            x[6, :2] = torch.tensor([1, -1]) * torch.finfo(dtype).max
        sample = Sample("pack_heads", (x,), f"{list(shape)} {dtype}", exact=True)
        yield strided(sample) if dtype is torch.float16 else sample


def _values(
    generator: torch.Generator, batch: int, heads: int, tokens: int, size: int, dtype: torch.dtype
) -> Tensor:
    """Ordinary, tiny and large heads, which lie in memory as a projection leaves them."""
    values = scaled_rows(generator, batch, heads, tokens * size, dtype=dtype)
    return values.view(batch, heads, tokens, size).transpose(1, 2).contiguous().transpose(1, 2)
