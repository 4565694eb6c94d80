"""Small floats on a GPU. A program takes some groups, and a block of each at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from triton import JITFunction

from opdeck.op_builder import Sample
from opdeck.op_builder.gpu.launch_plans import allocate
from opdeck.ops._common.triton import (
    contiguous,
    divide_up,
    launch,
    power_of_two,
)
from opdeck.ops.float_quantizer.functions import FORMATS
from opdeck.ops.float_quantizer.reference import Format

from . import programs

_TILE = 2048


def _launch(kernel: JITFunction, f: Format, size: int, scale: Tensor, *args: object) -> None:
    block = min(max(power_of_two(size), f.per_word), _TILE)
    is_integer = not f.exponent_bits
    about = (f.bits, f.mantissa_bits, f.lowest, f.highest, f.last_code, is_integer, f.per_word)
    tiles = divide_up(scale.numel(), _TILE // block)
    launch(kernel, scale.device, tiles, *args, about, _TILE // block, block)


def encode_floats(
    x: Tensor,
    noise: Tensor | None,
    size: int,
    exponent_bits: int,
    mantissa_bits: int,
    largest: float,
    shares_exponent: bool,
) -> tuple[Tensor, Tensor]:
    f = Format(exponent_bits, mantissa_bits, largest)
    *rows, width = x.shape
    codes = allocate(x, (*rows, width * f.bits // 8), torch.uint8)
    scale = allocate(x, (*rows, width // size), torch.uint8 if shares_exponent else torch.float32)
    args = (x.contiguous(), contiguous(noise), codes, scale, scale.numel(), size, f.largest)
    _launch(programs.encode, f, size, scale, *args)
    return codes, scale


def decode_floats(
    codes: Tensor,
    scale: Tensor,
    size: int,
    exponent_bits: int,
    mantissa_bits: int,
    largest: float,
    dtype: torch.dtype,
) -> Tensor:
    y = allocate(codes, (*scale.shape[:-1], scale.shape[-1] * size), dtype)
    args = (codes.contiguous(), scale.contiguous(), y, scale.numel(), size)
    _launch(programs.decode, Format(exponent_bits, mantissa_bits, largest), size, scale, *args)
    return y


def typical_calls() -> Iterator[Sample]:
    x = torch.zeros(16, 4096, dtype=torch.bfloat16)
    for name, size in (("fp8_e4m3", 512), ("fp6_e3m2", 512), ("mxfp4_e2m1", 32)):
        format, is_mx = (size, *FORMATS[name]), name.startswith("mx")
        codes = torch.zeros(16, 512 * Format(*FORMATS[name]).bits, dtype=torch.uint8)
        scale = torch.zeros(16, 4096 // size, dtype=torch.uint8 if is_mx else torch.float32)
        yield Sample("encode_floats", (x, None, *format, is_mx), name)
        yield Sample("decode_floats", (codes, scale, *format, x.dtype), name)
