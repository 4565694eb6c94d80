"""The inputs on which every activation kernel is checked."""

from collections.abc import Iterator, Sequence

import torch

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import layouts, normal, scaled_rows, strided

from .reference import KINDS

# The curves bend within a few units of zero, and exp overflows fp32 at 89.
_SCALES = (4.0, 1e-3, 40.0)


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    shapes = [(2, 256)] if quick else [(2,), (0, 8), (2, 0), (2, 9, 4098)]
    for dtype in FLOAT_TYPES:
        ragged = _every_operator(generator, (19, 166), dtype, KINDS)
        yield from map(strided, ragged) if dtype is torch.float16 else ragged
        for shape in shapes:
            yield from _every_operator(generator, shape, dtype, KINDS[:1])
    if quick:
        return
    x = scaled_rows(generator, 3, 83, dtype=torch.float32, scales=_SCALES)
    yield Sample("gelu", (x,), "an odd width")
    yield Sample("bias_activation", (x, x[0], KINDS.index("silu"), False), "an odd width")
    for label, x in layouts(generator, 40, torch.float32):
        yield Sample("gated_silu", (x,), label)
        yield Sample("gelu", (x,), label)
        yield Sample("gated_activation", (x, x.flip(0), KINDS.index("silu")), label)
        yield Sample("bias_activation", (x, None, KINDS.index("gelu_tanh"), True), label)
    gates = torch.tensor([-1e38, -200, -88.5, -20, 0, 20, 200, torch.nan], dtype=torch.float32)
    yield Sample("gated_silu", (torch.cat([gates, torch.ones_like(gates)]),), "extreme gates")
    small_times_large = torch.tensor([-20.0, 3e4], dtype=torch.float16)
    yield Sample("gated_silu", (small_times_large,), "a gate whose SiLU underflows fp16")
    yield Sample("gelu", (gates[:-2],), "extreme values")
    for kind, name in enumerate(KINDS):
        yield Sample("bias_activation", (gates[1:], None, kind, False), f"{name} of extreme values")


def _every_operator(
    generator: torch.Generator, shape: tuple[int, ...], dtype: torch.dtype, kinds: Sequence[str]
) -> Iterator[Sample]:
    x, label = scaled_rows(generator, *shape, dtype=dtype, scales=_SCALES), f"{list(shape)} {dtype}"
    yield Sample("gated_silu", (x,), label)
    # Far below zero, 1 + erf(x) cancels, in torch's own GELU too.
    yield Sample("gelu", (x,), label, atol=2.0**-24 * x.float().abs())
    bias = normal(generator, shape[-1], dtype=dtype)
    for kind, name in enumerate(kinds):
        # Over the three dtypes, each kind meets both forms of the gate and of the bias.
        variant = kind + FLOAT_TYPES.index(dtype)
        args = (x, None if variant % 3 == 2 else bias, kind, variant % 2 == 0)
        yield Sample("bias_activation", args, f"{name}, {label}")
        gate, value = x.unflatten(-1, (2, shape[-1] // 2)).unbind(-2)
        # The activation is rounded first. fp16 holds a small one only to within 2^-25.
        slack = (2.0**-24 * gate.float().abs() + 2.0**-25) * value.float().abs()
        yield Sample(
            "gated_activation", (gate, value / 8, kind), f"{name}, {label}", atol=slack / 8
        )
