"""The calls that are timed: a weight matrix, to and from four bits."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal

from . import reference


def workload(generator: torch.Generator) -> Iterator[Sample]:
    x, bits, size = normal(generator, 1024, 1024, dtype=torch.bfloat16), 4, 128
    codes, step, offset = reference.quantize(x, None, bits, size, False)
    calls = {
        **dict.fromkeys(
            ("quantize", "fake_quantize", "fake_quantize_"), (x, None, bits, size, False)
        ),
        "dequantize": (codes, step, offset, bits, size, x.shape[-1], False, x.dtype),
        "group_range": (x, size),
        "encode": (x, step, offset, None, bits, size, *reference.code_range(bits, False)),
    }
    for operator, args in calls.items():
        yield Sample(operator, args, "1024x1024 bf16, 4 bits in groups of 128", exact=True)
