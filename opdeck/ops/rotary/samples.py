"""The inputs on which every rotary kernel is checked."""

from collections.abc import Iterator

import torch

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import layouts, normal, scaled_rows, strided


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    yield from _rotations(generator, quick)
    yield from _pairs(generator, quick)
    cases = [(3, 3, 19, 70, 5, 3), (2, 1, 1, 64, 2, 1)]
    if not quick:
        cases += [(3, 1, 5, 2, 3, 1), (0, 1, 3, 8, 3, 1), (2, 2, 0, 8, 1, 1), (2, 1, 40, 128, 3, 1)]
    for dtype in FLOAT_TYPES:
        for batch, tables, tokens, size, heads, kv_heads in cases:
            qkv = scaled_rows(generator, batch, tokens, (heads + 2 * kv_heads) * size, dtype=dtype)
            cos, sin = normal(generator, 2, tables, tokens, size, dtype=dtype)
            label = f"{list(qkv.shape)} {dtype}"
            sample = Sample("split_rotary", (qkv, cos, sin, heads, kv_heads), label)
            yield strided(sample) if (size, dtype) == (70, torch.float16) else sample
    if quick:
        return
    for label, qkv in layouts(generator, 48, torch.bfloat16):
        cos, sin = normal(generator, 2, 3, 8, 2, dtype=torch.float32).unbind(-1)
        yield Sample("split_rotary", (qkv, cos, sin, 2, 2), label)


def _rotations(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    """Each of the tables' leading dimensions is broadcast in one case, and not in another."""
    cases = [((3, 3, 19, 70), (3, 3, 1)), ((2, 3, 19, 64), (1, 1, 19))]
    if not quick:
        cases += [((3, 2, 4, 2), (3, 1, 4)), ((0, 2, 3, 8), (1, 2, 1)), ((2, 2, 0, 8), (2, 2, 0))]
        cases += [((2, 2, 3, 0), (1, 1, 1)), ((3, 41, 7, 128), (1, 41, 1))]
    for dtype in FLOAT_TYPES:
        for shape, tables in cases:
            x = scaled_rows(generator, *shape, dtype=dtype)
            cos, sin = normal(generator, 2, *tables, shape[-1], dtype=dtype)
            sample = Sample("rotate", (x, cos, sin), f"{list(shape)} {dtype}")
            yield strided(sample) if (shape[-1], dtype) == (70, torch.float16) else sample
    if quick:
        return
    for label, x in layouts(generator, 48, torch.bfloat16):
        cos, sin = normal(generator, 2, 3, 1, 8, 2, dtype=torch.float32).unbind(-1)
        yield Sample("rotate", (x.unflatten(2, (6, 8)), cos, sin), label)


def _pairs(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    """Over the three dtypes, each order of the pairs meets both kinds of table."""
    cases = [((3, 3, 19, 70), 70), ((2, 1, 2, 83), 38)]
    if not quick:
        cases += [((0, 2, 3, 8), 8), ((1, 2, 3, 3), 2)]
    for variant, dtype in enumerate(FLOAT_TYPES):
        for number, (shape, width) in enumerate(cases):
            for reads in (False, True):
                x = scaled_rows(generator, *shape, dtype=dtype)
                columns = width // 2 if (variant + number + reads) % 3 == 2 else width
                tables = normal(generator, 2, *shape[:3], columns, dtype=dtype)
                cos, sin = tables[:, :, :1].expand_as(tables) if variant == 1 else tables
                args = (x, cos, sin, width, reads, (variant + number) % 2 == 1)
                sample = Sample("rotate_pairs", args, f"{list(shape)} {dtype}", exact=True)
                yield strided(sample) if dtype is torch.float16 and reads else sample
