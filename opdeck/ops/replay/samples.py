"""The inputs on which the graph's operators are checked. They must give torch's own bits."""

from collections.abc import Iterator

import torch

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import layouts, normal

from .reference import AT_LEAST, COPY


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    for dtype in FLOAT_TYPES:
        for width in (37,) if quick else (1, 37, 9000):
            x, out = (normal(generator, 2, 3, width, dtype=dtype) for _ in range(2))
            x[0, 0, 0] = torch.nan
            column = ("a column", normal(generator, 2, 3, 1, dtype=dtype).expand_as(x))
            for label, y in [column] if quick else [column, *layouts(generator, width, dtype)]:
                label = f"{width} {dtype}, {label}"
                for function in range(AT_LEAST + 1):
                    yield Sample("elementwise_", (out, x, y, function), label, exact=True)
                yield Sample("elementwise_", (out.bfloat16(), y, y, COPY), label, exact=True)
                yield Sample("place_", (out, 1, torch.tensor([2]), y[:, :1]), label, exact=True)
    for dtype in (torch.bool, torch.int64):
        x = normal(generator, 5, 3, dtype=dtype).t()
        yield Sample("elementwise_", (x.new_zeros(3, 5), x, x, COPY), str(dtype), exact=True)
