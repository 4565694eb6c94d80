"""The inputs on which every activation kernel is checked."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample
from opdeck.ops._sampling import FLOAT_TYPES, layouts, normal


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    shapes = [(3, 86), (2, 256)] if quick else [(3, 86), (2,), (0, 8), (2, 0), (2, 9, 4098)]
    for dtype in FLOAT_TYPES:
        for shape in shapes:
            x = 4 * normal(generator, *shape, dtype=dtype)
            yield Sample("gated_silu", (x,), f"{list(shape)} {dtype}")
            yield Sample("gelu", (x,), f"{list(shape)} {dtype}")
    if quick:
        return
    for label, x in layouts(generator, 40, torch.float32):
        yield Sample("gated_silu", (x,), label)
        yield Sample("gelu", (x,), label)
    gates = torch.tensor([-1e38, -200, -88.5, -20, 0, 20, 200, torch.nan], dtype=torch.float32)
    yield Sample("gated_silu", (torch.cat([gates, torch.ones_like(gates)]),), "extreme gates")
    yield Sample("gelu", (gates[:-2],), "extreme values")
