"""The inputs on which every norm kernel is checked."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import layouts, normal, scaled_rows, strided

from . import reference
from .reference import BIAS_GRAD, INPUT_GRAD, WEIGHT_GRAD

_EPS = 1e-5


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    yield from _quick(generator) if quick else _full(generator)
    yield from _gated(generator, quick)


def _full(generator: torch.Generator) -> Iterator[Sample]:
    for dtype in FLOAT_TYPES:
        x = scaled_rows(generator, 3, 83, dtype=dtype)
        yield from _every_operator(generator, f"3x83 {dtype}", x, dtype, eps=1e-6)
        yield from _every_operator(generator, f"fp32 weights, {dtype}", x, torch.float32, eps=0.1)
        yield from _every_operator(generator, f"no weights, {dtype}", x, None, eps=1e-12)
        for shape in [(2, 1), (7,), (2, 3, 256), (5, 8193), (0, 16), (300, 17)]:
            x = normal(generator, *shape, dtype=dtype)
            yield from _every_operator(generator, f"{shape} {dtype}", x, dtype)
    # As far as fp32 can square and add them.
    x = scaled_rows(generator, 3, 83, dtype=torch.float32, scales=(1e-15, 1.0, 1e15))
    yield from _every_operator(generator, "extreme rows", x, torch.float32, eps=1e-30)
    for label, x in layouts(generator, 40, torch.float32):
        yield from _every_operator(generator, label, x, torch.float32)
    offset = 40000 + normal(generator, 2, 100, dtype=torch.float32)
    yield Sample("norm", (offset, None, None, _EPS, False), "a large mean")
    yield Sample("norm", (torch.full_like(offset, 0.1), None, offset[0], _EPS, False), "constant")
    weight, bias = normal(generator, 2, 100, dtype=torch.float32)
    yield Sample("norm", (offset, weight, bias, _EPS, True), "RMS with a bias")
    offset[0, 5] = torch.nan
    yield Sample("norm", (offset.clone(), None, None, _EPS, True), "a NaN in one row")


def _quick(generator: torch.Generator) -> Iterator[Sample]:
    """Few, since a GPU compiles each. Each has a tiny row, in which a wrong eps shows."""
    fp32, bf16, fp16 = FLOAT_TYPES
    ragged = scaled_rows(generator, 67, 83, dtype=fp32)
    yield from map(strided, _every_operator(generator, "67x83 fp32", ragged, fp32, (False,)))
    aligned = scaled_rows(generator, 3, 256, dtype=bf16)
    yield from _every_operator(generator, "3x256 bf16", aligned, bf16, (True,), eps=1e-6)
    bare = scaled_rows(generator, 3, 144, dtype=fp16)
    yield from _every_operator(generator, "3x144 fp16", bare, None, (False,), eps=1e-2)
    mixed = scaled_rows(generator, 3, 83, dtype=bf16)  # as under autocast
    yield from _every_operator(generator, "bf16 with fp32 weights", mixed, fp32, (False,))
    # Rows that take several blocks, and whose variance is lost if it is taken as E[x²] - E[x]².
    shifted = 300 + normal(generator, 3, 1100, dtype=fp32)
    yield from _every_operator(generator, "a mean of 300", shifted, fp32, (False,), weighted=False)


def _gated(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    fp32, bf16, fp16 = FLOAT_TYPES
    # The shape, the dtypes of x and of the weight, eps, the group's size, gate_first and sigmoid
    cases: list[tuple[Any, ...]] = [
        ((19, 249), fp32, fp32, 1e-5, 83, False, False),
        ((3, 512), bf16, bf16, 1e-6, 256, True, False),
        ((3, 400), fp16, None, 1e-2, 400, False, True),
    ]
    if not quick:
        cases += [
            ((2, 3, 40), bf16, fp32, 0.1, 1, True, True),
            ((0, 8), fp32, None, 1.0, 4, True, True),
        ]
        cases += [((5, 8200), fp32, fp32, 1e-6, 8200, True, False)]
    for shape, dtype, parameters, *options in cases:
        x = scaled_rows(generator, *shape, dtype=dtype)
        gate = 3 * normal(generator, *shape, dtype=dtype)
        weight = normal(generator, shape[-1], dtype=parameters) if parameters else None
        sample = Sample("gated_norm", (x, gate, weight, *options), f"{shape} {dtype}")
        yield strided(sample) if shape[-1] % 2 else sample


def _every_operator(
    generator: torch.Generator,
    label: str,
    x: Tensor,
    parameters: torch.dtype | None,
    kinds: tuple[bool, ...] = (False, True),
    eps: float = _EPS,
    weighted: bool = True,
) -> Iterator[Sample]:
    grad = torch.empty_like(x).copy_(normal(generator, *x.shape, dtype=x.dtype))
    residual = torch.empty_like(x).copy_(x.roll(1, -1) / 3)  # so that a tiny row's sum is tiny
    for rms in kinds:
        weight, bias = (
            normal(generator, x.shape[-1], dtype=parameters) if parameters and used else None
            for used in (weighted, not rms)
        )
        name = f"{label}, {eps=}, {rms=}"
        rest = (weight, bias, eps, rms)
        yield Sample("norm", (x, *rest), name)
        yield Sample("norm_forward", (x, *rest), name)
        added = (x, residual, *rest)
        yield Sample("add_norm", added, name, oracle=lambda *a: add_then_norm(*a)[:2])
        yield Sample("add_norm_forward", added, name, oracle=add_then_norm)
        _, mean, rstd = reference.norm_forward(x, *rest)
        wanted = INPUT_GRAD | WEIGHT_GRAD * (weight is not None) | BIAS_GRAD * (bias is not None)
        args = (grad, residual if parameters else None, x, mean, rstd, weight, wanted, rms)
        # grad_x is a difference of terms as large as rstd, which cancel wholly in a row of one.
        yield Sample("norm_backward", args, name, atol=1e-6 * rstd[..., None])


def add_then_norm(x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The sum is rounded to the inputs' dtype first, as it is without fusion."""
    total = (x + residual).double()
    y, mean, rstd = reference.norm_forward(total, *rest)
    return y, total, mean, rstd
