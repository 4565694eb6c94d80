"""The calls that are timed: an adapter of rank 16 on a wide layer, for a few tokens."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal


def workload(generator: torch.Generator) -> Iterator[Sample]:
    x, y, down = normal(generator, 3, 16, 4096, dtype=torch.float32)
    up, label = normal(generator, 4096, 16, dtype=x.dtype), "16x4096, rank 16, fp32"
    yield Sample("thin_linear", (x, down), label)
    yield Sample("add_low_rank", ([y], x, [down], [up], [2.0]), label)
