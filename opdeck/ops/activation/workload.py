"""The calls that are timed: a feed-forward block's activations for a short prompt."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal

from .reference import KINDS


def workload(generator: torch.Generator) -> Iterator[Sample]:
    x, label = normal(generator, 128, 8192, dtype=torch.bfloat16), "128x8192 bf16"
    bias = normal(generator, 8192, dtype=x.dtype)
    yield Sample("bias_activation", (x, bias, KINDS.index("gelu"), False), f"gelu, {label}")
    yield Sample("gated_activation", (*x.chunk(2, 1), KINDS.index("silu")), f"silu, {label}")
    yield Sample("gated_silu", (x,), label)
    yield Sample("gelu", (x,), label)
