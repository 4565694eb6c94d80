"""The inputs on which the graph's operators are checked. They must give torch's own bits."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import layouts, normal, scaled_rows, strided

from .reference import Function

_COPY = int(Function.COPY)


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
    yield from _integers(generator)


def _both(generator: torch.Generator, label: str, y: Tensor, dim: int) -> Iterator[Sample]:
    x, out = (scaled_rows(generator, *y.shape, dtype=y.dtype) for _ in range(2))
    x[0, 0, 0], x[0, 1] = torch.nan, y[0, 1]
    label = f"{list(y.shape)} {y.dtype}, {label}"
    # Every dtype is computed in fp32, so the others show only how they are read and written.
    functions = range(Function.AND if y.dtype is torch.float32 else Function.SUBTRACT)
    for function in functions:
        yield Sample("elementwise_", (out, x, y, function), label, exact=True)
    yield Sample("elementwise_", (out.bfloat16(), y, y, _COPY), label, exact=True)
    mixed = (out > 0, x, y.float(), int(Function.LESS))
    yield Sample("elementwise_", mixed, label, exact=True)
    yield Sample("choose_", (out, x > y, x, y), label, exact=True)
    last = torch.tensor([y.shape[dim] - 1])
    yield Sample("place_", (out, dim, last, y.narrow(dim, 0, 1)), label, exact=True)


def _integers(generator: torch.Generator) -> Iterator[Sample]:
    x = torch.randint(-9, 9, (19, 3), generator=generator).t()
    y = torch.randint(1, 9, (3, 19), generator=generator, dtype=torch.int32)
    for function in Function:
        if function and function.takes(floats=False):
            yield Sample("elementwise_", (x * 0, x, y, int(function)), "integers", exact=True)
    for each in (x, x > 0):
        for out in (each.new_zeros(3, 19), y * 0, y.half()):
            label = f"{each.dtype} to {out.dtype}"
            yield Sample("elementwise_", (out, each, each, _COPY), label, exact=True)
