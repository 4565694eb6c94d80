"""The calls that are timed: a step of sequences of unequal lengths."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal


def workload(generator: torch.Generator) -> Iterator[Sample]:
    batch, columns, page_size = 8, 8, 64
    query = normal(generator, batch, 32, 1, 64, dtype=torch.bfloat16)
    keys, values = normal(generator, 2, batch * columns, 8, page_size, 64, dtype=torch.bfloat16)
    table = torch.randperm(batch * columns, generator=generator).view(batch, columns)
    ends = torch.arange(1, batch + 1)[:, None] * 63
    args = (query, keys, values, table, torch.zeros_like(ends), ends, 0.125, 0.0, None)
    yield Sample("paged_attention", args, "8 sequences of 63 to 504 tokens, 32 heads of 64, bf16")
    new_keys, new_values = normal(generator, 2, batch, 8, 1, 64, dtype=torch.bfloat16)
    written = (keys.clone(), values.clone(), new_keys, new_values, table[:, :1] * page_size)
    yield Sample("write_pages_", written, "8 tokens, 8 heads of 64, bf16")
