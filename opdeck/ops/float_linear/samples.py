"""The inputs on which every kernel for the float product is checked."""

from collections.abc import Iterator, Sequence

import torch

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import layouts, normal, scaled_rows, strided

_SCALES = (1.0, 1e-3, 30.0)


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    # Each order of the weight has a loop for few rows, and one for many.
    for dtype in FLOAT_TYPES:
        for transposed in (False, True):
            yield product(generator, (2,), 83, 695, dtype, transposed)
            yield product(generator, (2, 11), 19, 147, dtype, transposed, has_bias=False)
    # Rows of bf16 with an even width may be multiplied in pairs.
    yield product(generator, (17,), 19, 1430, torch.bfloat16, False)
    yield strided(product(generator, (5,), 9, 38, torch.bfloat16, False, ends=[1, 5]))
    yield strided(product(generator, (4,), 9, 21, torch.float16, False))
    yield product(generator, (21,), 11, 37, torch.float32, False, ends=[2, 2, 19, 20])
    yield product(generator, (2, 3), 11, 37, torch.bfloat16, True, ends=[1, 6], has_bias=False)
    if quick:
        return
    for transposed in (False, True):
        shapes = [([], 4, 8), ([0], 4, 8), ([2], 0, 8), ([2], 4, 0), ([1], 530, 70)]
        for rows, height, width in (*shapes, ([139], 135, 730)):
            yield product(generator, rows, height, width, torch.float32, transposed)
        for ends in ([], [-3, 150, 7, 900], [0, 0]):
            yield product(generator, (160,), 5, 9, torch.float16, transposed, ends=ends)
    for label, x in layouts(generator, 40, torch.float32):
        yield Sample(
            "float_linear", (x, normal(generator, 4, 40, dtype=x.dtype), None, None), label
        )


def product(
    generator: torch.Generator,
    rows: Sequence[int],
    height: int,
    width: int,
    dtype: torch.dtype,
    transposed: bool,
    *,
    ends: Sequence[int] | None = None,
    has_bias: bool = True,
) -> Sample:
    stack = () if ends is None else (len(ends),)
    x = scaled_rows(generator, *rows, width, dtype=dtype, scales=_SCALES)
    weight = normal(generator, *stack, height, width, dtype=dtype)
    if transposed:
        weight = weight.mT.contiguous().mT
    bias = normal(generator, *stack, height, dtype=dtype) if has_bias else None
    args = (x, weight, bias, None if ends is None else torch.tensor(ends, dtype=torch.int32))
    label = f"{list(rows)} by {list(weight.shape)} {dtype}{', transposed' * transposed}"
    return Sample("float_linear", args, label if ends is None else f"{label}, ends {list(ends)}")
