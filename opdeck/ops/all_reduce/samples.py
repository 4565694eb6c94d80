"""Steps at which every other rank has already arrived, so that one process can run them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal

from . import layout, reference

_TAG = 7


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    cases = [(3, 83, 1)] if quick else [(1, 5, 1), (2, 768, 2), (5, 83, 2**32), (3, 0, 2**31 + 1)]
    for ranks, width, step in cases:
        for dtype in FLOAT_TYPES:
            label = f"{ranks} ranks, {width} {dtype}, step {step}"
            equal = [normal(generator, 1, width, dtype=dtype) for _ in range(ranks)]
            yield _sample("shared_sum", torch.zeros_like(equal[0]), equal, step, label)
            uneven = [normal(generator, 2, width + rank, dtype=dtype) for rank in range(ranks)]
            out = torch.zeros_like(torch.cat(uneven, dim=1))
            yield _sample("shared_gather", out, uneven, step, label)


def _sample(operator: str, out: Tensor, parts: list[Tensor], step: int, label: str) -> Sample:
    rank = len(parts) // 2
    slot_bytes = parts[-1].nbytes // 64 * 64 + 64
    segment = torch.zeros(len(parts), layout.row_bytes(slot_bytes), dtype=torch.uint8)
    for other, part in enumerate(parts):
        posted = step - 1 if other == rank else step
        reference.post(part, segment, other, posted, _TAG, operator == "shared_sum")
    return Sample(operator, (out, parts[rank], segment, rank, step, _TAG, 0.0), label, exact=True)
