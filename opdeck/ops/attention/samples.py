"""The inputs on which every attention kernel is checked."""

from collections.abc import Iterator

import torch

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    yield from _one_token(generator, quick)
    cases = [(2, 4, 2, 7, 19, 70, 38), (1, 3, 1, 41, 90, 64, 64)]
    if not quick:
        cases += [(1, 2, 2, 5, 3, 1, 130), (2, 2, 1, 0, 3, 8, 8), (1, 2, 2, 3, 0, 8, 8)]
    for dtype in FLOAT_TYPES:
        for batch, heads, kv_heads, length, tokens, size, value_size in cases:
            query = normal(generator, batch, length, heads, size, dtype=dtype).transpose(1, 2)
            key = normal(generator, batch, kv_heads, tokens, size, dtype=dtype)
            value = normal(generator, batch, kv_heads, tokens, value_size, dtype=dtype)
            mask = normal(generator, batch, 1, length, tokens, dtype=dtype) > -0.5
            mask[:, :, :1], mask[..., : tokens // 2] = False, False
            bias = normal(generator, 1, heads, 1, tokens, dtype=dtype)
            bias[..., -2:] = -torch.inf
            for label, *options in (
                ("masked, biased, capped", mask, bias, 0.2, False, 0, 3.0),
                ("causal, windowed", None, None, 0.1, True, 11, 0.0),
                *([] if quick else [("plain", None, None, 1.0, False, 0, 0.0)]),
            ):
                label = f"{list(query.shape)} {dtype}, {label}"
                yield Sample("attention", (query, key, value, *options), label)


def _one_token(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    cases = [(2, 4, 2, 19, 70), (1, 9, 3, 300, 64)]
    if not quick:
        cases += [(3, 1, 1, 1, 1), (0, 2, 1, 3, 8), (1, 2, 2, 0, 8)]
    for dtype in FLOAT_TYPES:
        for batch, heads, kv_heads, tokens, size in cases:
            query = normal(generator, batch, heads, 1, size, dtype=dtype)
            key = normal(generator, batch, kv_heads, tokens, size, dtype=dtype)
            value = normal(generator, batch, tokens, kv_heads, size, dtype=dtype).transpose(1, 2)
            label = f"{list(key.shape)} {dtype}"
            mask = normal(generator, batch, 1, 1, tokens, dtype=dtype) > 0
            mask[1:2] = False
            yield Sample("decode_attention", (query, key, value, mask, 0.2), f"{label}, masked")
            if not quick:
                yield Sample("decode_attention", (query, key, value, None, 2.0), label)
                yield Sample("decode_attention", (query, key, value, mask[:1], 0.2), label)
