"""The call that is timed: a short prompt."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from opdeck.op_builder import Sample

from .samples import Sizes, sample


def workload(generator: torch.Generator) -> Iterator[Sample]:
    prompt = sample(generator, Sizes(1, 16, 16, 16, 128, 128), torch.bfloat16)
    yield replace(prompt, label="16 tokens, 16 heads of 128, bf16")
