"""The call that is timed: a prompt in a Mamba-2 layer."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from opdeck.op_builder import Sample

from .samples import Sizes, call


def workload(generator: torch.Generator) -> Iterator[Sample]:
    sizes = Sizes(batch=1, tokens=64, heads=24, head_channels=64, groups=1, size=128)
    sample = call(generator, sizes, torch.bfloat16)
    yield replace(sample, label="64 tokens, 24 heads of 64, state of 128, bf16")
