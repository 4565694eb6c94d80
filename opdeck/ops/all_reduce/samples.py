"""Steps at which every other rank has already arrived, so that one process can run them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import scaled_rows

from . import layout, reference


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    # Three ranks or more, since a sum of two is rounded once in any kernel.
    few = [(5, 83, 1), (3, 83, 2), (4, 128, 7)]
    many = [(1, 5, 1), (2, 768, 2), (5, 83, 2**32), (3, 0, 2**31 + 1), (17, 83, 50)]
    for number, dtype in enumerate(FLOAT_TYPES):
        for ranks, width, step in [few[number]] if quick else many:
            label = f"{ranks} ranks, {width} {dtype}, step {step}"
            equal = [scaled_rows(generator, 19, width, dtype=dtype) for _ in range(ranks)]
            yield step_sample("shared_sum", torch.zeros_like(equal[0]), equal, step, label)
            uneven = [scaled_rows(generator, 19, width + n, dtype=dtype) for n in range(ranks)]
            out = torch.zeros_like(torch.cat(uneven, dim=1))
            yield step_sample("shared_gather", out, uneven, step, label)


def step_sample(operator: str, out: Tensor, parts: list[Tensor], step: int, label: str) -> Sample:
    """The rank, the tag and the timeout change with the step."""
    rank, tag, timeout = step % len(parts), 7 + step % 5, 0.01 * (step % 2)
    slot_bytes, is_sum = parts[-1].nbytes // 64 * 64 + 64, operator == "shared_sum"
    segment = torch.zeros(len(parts), layout.row_bytes(slot_bytes), dtype=torch.uint8)
    for other, part in enumerate(parts):
        posted = step - 1 if other == rank else step
        reference.post(part.view(1, -1) if is_sum else part, segment, other, posted, tag, is_sum)
    args = (out, parts[rank], segment, rank, step, tag, timeout)
    return Sample(operator, args, label, exact=True)
