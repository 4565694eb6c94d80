"""The call that is timed: a prompt in a linear-attention layer."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from opdeck.op_builder import Sample

from .samples import call


def workload(generator: torch.Generator) -> Iterator[Sample]:
    sample = call(generator, (1, 128, 6144), 4, 4, torch.bfloat16)
    yield replace(sample, label="128 tokens, 6144 channels, 4 taps, bf16")
