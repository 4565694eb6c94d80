"""The calls that are timed: a short prompt, and one token."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from opdeck.op_builder import Sample

from .samples import Sizes, both_operators


def workload(generator: torch.Generator) -> Iterator[Sample]:
    prompt, _ = both_operators(generator, Sizes(1, 32, 16, 16, 128, 128), torch.bfloat16)
    yield replace(prompt, label="32 tokens, 16 heads of 128, bf16")
    _, step = both_operators(generator, Sizes(1, 1, 16, 16, 128, 128), torch.bfloat16)
    yield replace(step, label="1 token, 16 heads of 128, bf16")
