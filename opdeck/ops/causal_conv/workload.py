"""The call that is timed: a prompt in a linear-attention layer."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample

from .samples import call


def workload(generator: torch.Generator) -> Iterator[Sample]:
    yield call(generator, (1, 128, 6144), 4, 4, torch.bfloat16)
