"""The calls that are timed: a decoding step's residual sum, a mask and a write to the cache."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal

from .reference import Function


def workload(generator: torch.Generator) -> Iterator[Sample]:
    out, x, y = normal(generator, 3, 1, 1, 4096, dtype=torch.bfloat16)
    yield Sample("elementwise_", (out, x, y, int(Function.ADD)), "add, 4096 bf16", exact=True)
    yield Sample("choose_", (out, x > 0, x, y), "4096 bf16", exact=True)
    cache = normal(generator, 1, 8, 1024, 128, dtype=torch.bfloat16)
    args = (cache, 2, torch.tensor([500]), normal(generator, 1, 8, 1, 128, dtype=cache.dtype))
    yield Sample("place_", args, "1 of 1024 tokens, 8 heads of 128, bf16", exact=True)
