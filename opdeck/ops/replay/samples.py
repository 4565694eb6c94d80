"""The inputs on which the graph's operators are checked. They must give torch's own bits."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import layouts, normal, scaled_rows, strided

from .reference import AT_LEAST, COPY


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    for dim, dtype in enumerate(FLOAT_TYPES):
        shape = (3, 19, 83)
        column = normal(generator, 3, 19, 1, dtype=dtype).expand(shape)
        ragged = _both(generator, "a column", column, dim)
        yield from map(strided, ragged) if dtype is torch.float32 else ragged
        if quick:
            continue
        for width in (1, 37, 9000):
            column = normal(generator, 2, 3, 1, dtype=dtype).expand(2, 3, width)
            for label, y in [("a column", column), *layouts(generator, width, dtype)]:
                yield from _both(generator, label, y, 1)
    for dtype in (torch.bool, torch.int64):
        x = normal(generator, 5, 3, dtype=dtype).t()
        yield Sample("elementwise_", (x.new_zeros(3, 5), x, x, COPY), str(dtype), exact=True)


def _both(generator: torch.Generator, label: str, y: Tensor, dim: int) -> Iterator[Sample]:
    x, out = (scaled_rows(generator, *y.shape, dtype=y.dtype) for _ in range(2))
    x[0, 0, 0] = torch.nan
    label = f"{list(y.shape)} {y.dtype}, {label}"
    for function in range(AT_LEAST + 1):
        yield Sample("elementwise_", (out, x, y, function), label, exact=True)
    yield Sample("elementwise_", (out.bfloat16(), y, y, COPY), label, exact=True)
    last = torch.tensor([y.shape[dim] - 1])
    yield Sample("place_", (out, dim, last, y.narrow(dim, 0, 1)), label, exact=True)
