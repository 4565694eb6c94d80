"""The calls that are timed: a prompt's queries and keys, with grouped heads."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal


def workload(generator: torch.Generator) -> Iterator[Sample]:
    heads, kv_heads, size = 32, 8, 128
    qkv = normal(generator, 1, 128, (heads + 2 * kv_heads) * size, dtype=torch.bfloat16)
    angles = normal(generator, 1, 128, size, dtype=torch.bfloat16)
    args = (qkv, angles.cos(), angles.sin(), heads, kv_heads)
    label = "128 tokens, 32 heads of 128, bf16"
    yield Sample("split_rotary", args, label)
    query = normal(generator, 1, heads, 128, size, dtype=torch.bfloat16)
    yield Sample("rotate", (query, angles.cos()[None], angles.sin()[None]), label)
    tables = (table.expand_as(query) for table in (angles.cos(), angles.sin()))
    yield Sample("rotate_pairs", (query, *tables, size, False, False), label, exact=True)
