"""The calls on which every optimizer is timed: a step of one layer's weight."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal

from .samples import Sampler


def workload_of(sampler: Sampler, generator: torch.Generator) -> Iterator[Sample]:
    # One tensor, since a lazy device compiles the update anew for each.
    params = [normal(generator, 768, 512, dtype=torch.float32)]
    for state in (None, torch.uint8):
        sample = sampler.sample(generator, "768x512 fp32", params, state=state)
        yield sample
        yield sampler.packed(sample)
