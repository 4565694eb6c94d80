"""The calls that are timed: one rank's share of a step, once the other has arrived."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal

from .samples import step_sample


def workload(generator: torch.Generator) -> Iterator[Sample]:
    parts, label = list(normal(generator, 2, 1, 4096, dtype=torch.bfloat16)), "2 ranks, 4096 bf16"
    yield step_sample("shared_sum", torch.zeros_like(parts[0]), parts, 1, label)
    yield step_sample("shared_gather", torch.zeros_like(torch.cat(parts, dim=1)), parts, 1, label)
