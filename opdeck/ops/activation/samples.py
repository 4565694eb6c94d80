"""The inputs on which every activation kernel is checked."""

from collections.abc import Iterator

import torch

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import layouts, normal

from .reference import KINDS


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    shapes = [(3, 86), (2, 256)] if quick else [(3, 86), (2,), (0, 8), (2, 0), (2, 9, 4098)]
    for dtype in FLOAT_TYPES:
        for shape in shapes:
            x = 4 * normal(generator, *shape, dtype=dtype)
            yield Sample("gated_silu", (x,), f"{list(shape)} {dtype}")
            yield Sample("gelu", (x,), f"{list(shape)} {dtype}")
            bias = normal(generator, shape[-1], dtype=dtype)
            for kind, name in enumerate(KINDS if shape == (3, 86) else KINDS[:1]):
                args = (x, bias, kind, (kind + dtype.itemsize // 2) % 2 == 0)
                yield Sample("bias_activation", args, f"{name}, {list(shape)} {dtype}")
    if quick:
        return
    for label, x in layouts(generator, 40, torch.float32):
        yield Sample("gated_silu", (x,), label)
        yield Sample("gelu", (x,), label)
        yield Sample("bias_activation", (x, None, KINDS.index("gelu_tanh"), True), label)
    gates = torch.tensor([-1e38, -200, -88.5, -20, 0, 20, 200, torch.nan], dtype=torch.float32)
    yield Sample("gated_silu", (torch.cat([gates, torch.ones_like(gates)]),), "extreme gates")
    yield Sample("gelu", (gates[:-2],), "extreme values")
    for kind, name in enumerate(KINDS):
        yield Sample("bias_activation", (gates[1:], None, kind, False), f"{name} of extreme values")
