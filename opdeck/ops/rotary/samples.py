"""The inputs on which every rotary kernel is checked."""

from collections.abc import Iterator

import torch

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import layouts, normal


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    yield from _rotations(generator, quick)
    cases = [(2, 2, 3, 40), (1, 1, 1, 64)]
    if not quick:
        cases += [(3, 1, 5, 2), (0, 1, 3, 8), (2, 2, 0, 8), (2, 1, 40, 128)]
    for dtype in FLOAT_TYPES:
        for batch, tables, tokens, size in cases:
            qkv = normal(generator, batch, tokens, 5 * size, dtype=dtype)
            cos, sin = normal(generator, 2, tables, tokens, size, dtype=dtype)
            yield Sample("split_rotary", (qkv, cos, sin, 3, 1), f"{list(qkv.shape)} {dtype}")
    if quick:
        return
    for label, qkv in layouts(generator, 48, torch.bfloat16):
        cos, sin = normal(generator, 2, 3, 8, 2, dtype=torch.float32).unbind(-1)
        yield Sample("split_rotary", (qkv, cos, sin, 2, 2), label)


def _rotations(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    """Each of the tables' leading dimensions is broadcast in one case, and not in another."""
    cases = [((2, 3, 5, 38), (2, 3, 1)), ((2, 3, 5, 64), (1, 1, 5))]
    if not quick:
        cases += [((3, 2, 4, 2), (3, 1, 4)), ((0, 2, 3, 8), (1, 2, 1)), ((2, 2, 0, 8), (2, 2, 0))]
        cases += [((2, 2, 3, 0), (1, 1, 1)), ((3, 41, 7, 128), (1, 41, 1))]
    for dtype in FLOAT_TYPES:
        for shape, tables in cases:
            x = normal(generator, *shape, dtype=dtype)
            cos, sin = normal(generator, 2, *tables, shape[-1], dtype=dtype)
            yield Sample("rotate", (x, cos, sin), f"{list(shape)} {dtype}")
    if quick:
        return
    for label, x in layouts(generator, 48, torch.bfloat16):
        cos, sin = normal(generator, 2, 3, 1, 8, 2, dtype=torch.float32).unbind(-1)
        yield Sample("rotate", (x.unflatten(2, (6, 8)), cos, sin), label)
