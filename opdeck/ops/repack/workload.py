"""The call that is timed: a matrix whose blocks have an fp16 scale and 32 codes of a byte."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample
from opdeck.ops.linear.packings.layout import TILE

from .plan import Bit, Item, Plan


def workload(generator: torch.Generator) -> Iterator[Sample]:
    bits = [Bit(source) for source in range(8 * 34)]
    lines = [Item(bits[first : first + 32]) for first in range(16, len(bits), 32)]
    plan = Plan.of(34, [Item(bits[:16]), *lines])
    source = torch.randint(256, (2048, 64 * 34), generator=generator, dtype=torch.uint8)
    out = torch.zeros_like(source).view(len(source) // TILE, -1)
    args = (out, source, torch.arange(len(source)), *plan)
    yield Sample("repack_blocks", args, "2048x2048, 8-bit codes", exact=True)
