"""The inputs on which every norm kernel is checked."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import layouts, normal

from . import reference

_EPS = 1e-5


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    if quick:  # few, since a GPU compiles each; ragged and aligned widths take different code
        for dtype, width, rms in zip(
            FLOAT_TYPES, (83, 256, 144), (False, True, False), strict=True
        ):
            x = normal(generator, 3, width, dtype=dtype)
            yield from _every_operator(generator, f"3x{width} {dtype}", x, dtype, (rms,))
        return
    for dtype in FLOAT_TYPES:
        x = normal(generator, 3, 83, dtype=dtype)
        yield from _every_operator(generator, f"3x83 {dtype}", x, dtype)
        yield from _every_operator(generator, f"fp32 weights, {dtype}", x, torch.float32)
        yield from _every_operator(generator, f"no weights, {dtype}", x, None)
        for shape in [(2, 1), (7,), (2, 3, 256), (5, 8193), (0, 16), (300, 17)]:
            x = normal(generator, *shape, dtype=dtype)
            yield from _every_operator(generator, f"{shape} {dtype}", x, dtype)
    for label, x in layouts(generator, 40, torch.float32):
        yield from _every_operator(generator, label, x, torch.float32)
    offset = 40000 + normal(generator, 2, 100, dtype=torch.float32)
    yield Sample("norm", (offset, None, None, _EPS, False), "a large mean")
    yield Sample("norm", (torch.full_like(offset, 0.1), None, offset[0], _EPS, False), "constant")
    offset[0, 5] = torch.nan
    yield Sample("norm", (offset.clone(), None, None, _EPS, True), "a NaN in one row")


def _every_operator(
    generator: torch.Generator,
    label: str,
    x: Tensor,
    parameters: torch.dtype | None,
    kinds: tuple[bool, ...] = (False, True),
) -> Iterator[Sample]:
    other = torch.empty_like(x).copy_(normal(generator, *x.shape, dtype=x.dtype))
    for rms in kinds:
        weight, bias = (
            normal(generator, x.shape[-1], dtype=parameters) if parameters and used else None
            for used in (True, not rms)
        )
        name = f"{label}, rms={rms}"
        rest = (weight, bias, _EPS, rms)
        yield Sample("norm", (x, *rest), name)
        yield Sample("norm_forward", (x, *rest), name)
        yield Sample("add_norm", (x, other, *rest), name, oracle=lambda *a: _add_then_norm(*a)[:2])
        yield Sample("add_norm_forward", (x, other, *rest), name, oracle=_add_then_norm)
        _, mean, rstd = reference.norm_forward(x, *rest)
        wanted = 7 if parameters else 1
        # grad_x is a difference of terms as large as rstd, which cancel wholly in a row of one.
        atol = 1e-6 * float(rstd.max()) if rstd.numel() else 0.0
        args = (other, x if rms else None, x, mean, rstd, weight, wanted, rms)
        yield Sample("norm_backward", args, name, atol=atol)


def _add_then_norm(x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The sum is rounded to the inputs' dtype first, as it is without fusion."""
    total = (x + residual).double()
    y, mean, rstd = reference.norm_forward(total, *rest)
    return y, total, mean, rstd
