"""The inputs on which every quantizer kernel must equal the reference, bit for bit."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import layouts, normal, scaled_rows, strided

from . import reference


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    seed = torch.randint(2**32, (2,), generator=generator)
    fp32, fp16 = (scaled_rows(generator, 3, 83, dtype=t) for t in (torch.float32, torch.float16))
    bf16 = scaled_rows(generator, 19, 165, dtype=torch.bfloat16)
    aligned = scaled_rows(generator, 3, 256, dtype=torch.float32)
    yield from _every_operator("3x256", aligned, None, 8, 128, True)
    yield from _every_operator("19x165", bf16, None, 4, 9, False)
    yield from map(strided, _every_operator("3x83", fp16, seed, 2, 19, False))
    if quick:
        return
    yield from _every_operator("3x83", fp32, None, 8, 32, True)
    yield from _every_operator("83 groups", bf16[:3], None, 8, 2, False)
    yield from _every_operator("one group", fp16, seed + 1, 2, 83, False)
    for bits in (2, 4, 8):
        for symmetric in (True, False):
            yield from _every_operator("3x83", fp32, seed, bits, 7, symmetric)
            yield from _every_operator("special values", _special(), None, bits, 4, symmetric)
    for shape, dtype, bits, group_size in [
        ((5,), torch.float16, 8, 1),
        ((2, 1), torch.float32, 2, 2**62),
        ((2, 3, 256), torch.bfloat16, 8, 128),
        ((9, 4301), torch.float32, 4, 301),
        ((2, 20011), torch.float32, 2, 2**62),
        ((0, 16), torch.float32, 4, 8),
        ((3, 0), torch.float32, 4, 8),
    ]:
        x = normal(generator, *shape, dtype=dtype)
        yield from _every_operator(str(shape), x, None, bits, group_size, True)
    for label, x in layouts(generator, 40, torch.float32):
        yield from _every_operator(label, x, seed, 4, 16, True, in_place=label != "expanded")


def _special() -> Tensor:
    groups = [
        [0, 0, 0, 0],
        [9, 9, 9, 9],
        [-9, -9, -9, -9],
        [0.5, 1.5, 2.5, 127],
        [1.5, 4.5, -7.5, 381],  # ties that multiplying by a reciprocal would miss
        [1, torch.nan, 2, 3],
        [1, 2, -torch.inf, 3],
        [torch.finfo(torch.float32).min, 0, 1, 1e-30],
    ]
    return torch.tensor(groups, dtype=torch.float32).view(2, 16)


def _every_operator(
    label: str,
    x: Tensor,
    seed: Tensor | None,
    bits: int,
    group_size: int,
    symmetric: bool,
    in_place: bool = True,
) -> Iterator[Sample]:
    rounding = "nearest" if seed is None else "stochastic"
    name = f"{label} {x.dtype}, {bits} bits in groups of {group_size}, {symmetric=}, {rounding}"
    args = (x, seed, bits, group_size, symmetric)
    yield Sample("quantize", args, name, exact=True)
    yield Sample("fake_quantize", args, name, exact=True, check=_check_against_float64)
    if in_place:
        yield Sample("fake_quantize_", args, name, exact=True, check=_check_against_float64)
    yield Sample("group_range", (x, group_size), name, exact=True)

    codes, step, offset = reference.quantize(*args)
    shift = None if symmetric else offset
    decoding = (codes, step, shift, bits, group_size, x.shape[-1], symmetric, x.dtype)
    yield Sample("dequantize", decoding, name, exact=True)
    low, high = reference.code_range(bits, symmetric)
    # A finer step than the values need, so that both ends clamp.
    encoding = (x, step * 0.7, shift, seed, bits, group_size, low - symmetric, high)
    yield Sample("encode", encoding, name, exact=True)


def _check_against_float64(args: tuple[Any, ...], results: list[Tensor]) -> None:
    """Each value is within half a step of where it was, or a whole one if rounded at random."""
    x, seed, bits, group_size, symmetric = args
    least, greatest = (
        reference.spread(end, group_size, x.shape[-1]).double()
        for end in reference.group_range(x, group_size)
    )
    largest = torch.maximum(-least, greatest)
    step = largest / (2 ** (bits - 1) - 1) if symmetric else (greatest - least) / (2**bits - 1)
    allowed = step * (0.5 if seed is None else 1.0) + largest * 2 * torch.finfo(x.dtype).eps
    error = (results[0].double() - x.double()).abs()
    if not ((error <= allowed) | (step.isnan() & error.isnan())).all():
        raise AssertionError("a value moved further than rounding allows")
