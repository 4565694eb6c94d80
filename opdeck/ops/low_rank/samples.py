"""The inputs on which every kernel for low-rank adapters is checked."""

from collections.abc import Iterator, Sequence

import torch

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import layouts, normal, scaled_rows, strided

_SCALES = (1.0, 1e-3, 30.0)


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    for dtype in FLOAT_TYPES:
        # Long rows and short ones have a loop each.
        calls = [product(generator, (3,), 7, 595, dtype), product(generator, (2, 5), 83, 19, dtype)]
        calls.append(sums(generator, (9,), 83, [(3, 83), (19, 6)], dtype, dtype))
        yield from map(strided, calls) if dtype is torch.float16 else calls
    yield sums(generator, (1, 1), 64, [(8, 64)], torch.float32, torch.bfloat16)
    if quick:
        return
    for rows, height, width in ([], 4, 8), ([0], 4, 8), ([2], 0, 8), ([2], 4, 0), ([19], 130, 70):
        yield product(generator, rows, height, width, torch.float32)
    yield sums(generator, (2, 0), 8, [(2, 8)], torch.float32, torch.float32)
    yield sums(generator, (33,), 130, [(70, 300), (0, 4)], torch.bfloat16, torch.float32)
    for label, x in layouts(generator, 40, torch.float32):
        down, up = normal(generator, 2, 4, 40, dtype=x.dtype)
        yield Sample("thin_linear", (x, down), label)
        yield Sample("add_low_rank", ([x], x, [down], [up.T], [0.3]), label)


def product(
    generator: torch.Generator, rows: Sequence[int], height: int, width: int, dtype: torch.dtype
) -> Sample:
    x = scaled_rows(generator, *rows, width, dtype=dtype, scales=_SCALES)
    weight = normal(generator, height, width, dtype=dtype)
    return Sample("thin_linear", (x, weight), f"{list(rows)} by {height} x {width} {dtype}")


def sums(
    generator: torch.Generator,
    rows: Sequence[int],
    width: int,
    shapes: Sequence[tuple[int, int]],
    dtype: torch.dtype,
    result_dtype: torch.dtype,
) -> Sample:
    """`shapes` are ranks and heights. Sums of whole numbers are exact, so each rounding shows."""

    def whole(*shape: int) -> torch.Tensor:
        return torch.randint(-9, 10, shape, generator=generator).to(dtype)

    ys = [normal(generator, *rows, height, dtype=result_dtype) for _, height in shapes]
    downs = [whole(rank, width) for rank, _ in shapes]
    ups = [whole(height, rank) for rank, height in shapes]
    args = (ys, whole(*rows, width), downs, ups, [0.375, -0.0390625][: len(shapes)])
    return Sample("add_low_rank", args, f"{list(shapes)}, {dtype} to {result_dtype}", exact=True)
