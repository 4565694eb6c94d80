"""The calls that are timed: a prompt, and one token that follows a long one."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal

from .narrow import pack_heads


def workload(generator: torch.Generator) -> Iterator[Sample]:
    query, key, value = normal(generator, 3, 1, 12, 256, 64, dtype=torch.bfloat16)
    prompt = (query, key, value, None, None, 0.125, True, 0, 0.0)
    yield Sample("attention", prompt, "causal, 256 tokens, 12 heads of 64, bf16")
    sinks = normal(generator, 12, dtype=torch.bfloat16)
    yield Sample(
        "attention_with_sinks", (*prompt, sinks), "causal, 256 tokens, 12 heads of 64, bf16"
    )
    query = normal(generator, 1, 32, 1, 128, dtype=torch.bfloat16)
    key, value = normal(generator, 2, 1, 8, 1024, 128, dtype=torch.bfloat16)
    args = (query, key, value, None, 128**-0.5)
    yield Sample("decode_attention", args, "1024 tokens, 32 heads of 128, bf16")
    adjusted = (*args, 30.0, normal(generator, 32, dtype=torch.bfloat16))
    yield Sample("adjusted_decode_attention", adjusted, "1024 tokens, 32 heads of 128, bf16")
    packed = (query, pack_heads(key), pack_heads(value), None)
    label = "1024 tokens, 32 heads of 128, bf16 on 8 bits"
    yield Sample("narrow_attention", (*packed, None, 128**-0.5, False, 0, 0.0, None), label)
    yield Sample("narrow_decode_attention", (*packed, 128**-0.5, 0.0, None), label)
    yield Sample("pack_heads", (key,), "1024 tokens, 8 heads of 128, bf16")
