"""The calls that are timed: a layer for one token, and for a batch."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal


def workload(generator: torch.Generator) -> Iterator[Sample]:
    weight = normal(generator, 2048, 2048, dtype=torch.float32)
    for rows in (1, 32):
        x = normal(generator, rows, 2048, dtype=weight.dtype)
        yield Sample("float_linear", (x, weight, None, None), f"{rows}x2048 by 2048x2048, fp32")
