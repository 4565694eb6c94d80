"""The inputs on which every kernel of the gated delta rule is checked."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal, scaled_rows, strided


class Sizes(NamedTuple):
    batch: int
    tokens: int
    key_heads: int
    heads: int
    key_size: int
    value_size: int


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    fp32, bf16, fp16 = FLOAT_TYPES
    yield strided(sample(generator, Sizes(3, 3, 3, 3, 19, 83), fp32))
    yield sample(generator, Sizes(1, 1, 1, 2, 67, 64), bf16)
    yield sample(generator, Sizes(1, 19, 2, 4, 16, 8), fp16, normalize=False)
    if quick:
        return
    for sizes in (
        Sizes(1, 67, 1, 1, 5, 3),  # the CPU takes tokens in blocks
        Sizes(1, 2, 67, 67, 3, 2),
        Sizes(2, 3, 1, 3, 128, 160),  # threads divide a head's columns
        Sizes(0, 2, 1, 2, 4, 4),
        Sizes(2, 0, 1, 2, 4, 4),
        Sizes(1, 2, 1, 1, 0, 4),
    ):
        yield sample(generator, sizes, fp32)


def sample(
    generator: torch.Generator, sizes: Sizes, dtype: torch.dtype, normalize: bool = True
) -> Sample:
    """Queries, keys and values are parts of one projection, as in a model."""
    batch, tokens, key_heads, heads, key_size, value_size = sizes
    if normalize:  # the epsilon shows in a tiny row
        query, key = scaled_rows(generator, 2, batch, tokens, key_heads, key_size, dtype=dtype)
    else:  # a key that is much longer than 1 makes the state diverge
        query, key = normal(generator, 2, batch, tokens, key_heads, key_size, dtype=dtype)
        key = key / max(key_size, 1) ** 0.5
    value = normal(generator, batch, tokens, heads, value_size, dtype=dtype)
    parts = [tensor.flatten(2) for tensor in (query, key, value)]
    joined = torch.cat(parts, 2).split([part.shape[2] for part in parts], 2)
    query, key, value = (
        part.view(like.shape) for part, like in zip(joined, (query, key, value), strict=True)
    )
    gates = normal(generator, 2, batch, tokens, heads, dtype=torch.float32)
    log_decay, beta = -F.softplus(3 * gates[0] - 2), gates[1].sigmoid().to(dtype)
    state = normal(generator, batch, heads, key_size, value_size, dtype=torch.float32)
    label, scale = f"{tuple(sizes)} {dtype}", 0.3 if normalize else 1.5
    args = (query, key, value, log_decay, beta, scale, normalize, state)
    return Sample("gated_delta_rule_", args, label)
