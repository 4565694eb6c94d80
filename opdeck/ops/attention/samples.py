"""The inputs on which every attention kernel is checked."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample
from opdeck.ops._sampling import FLOAT_TYPES, normal


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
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
