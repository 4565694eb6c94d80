"""The two operators. reference.py states what they compute."""

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import (
    Output,
    check_dtype,
    check_floats,
    check_rows,
    check_shape,
    require,
)

from . import reference
from .reference import Format

# `digits` counts the mantissa bits. Programs that `torch.export` has saved hold that name.
_FORMAT = "int group_size, int exponent_bits, int digits, float largest"


def _bits(size: int, exponent_bits: int, mantissa_bits: int, largest: float) -> int:
    is_known = 0 <= exponent_bits <= 5 and 1 <= mantissa_bits <= 10 and exponent_bits != 1
    format = Format(exponent_bits, mantissa_bits, largest)
    bits = format.bits
    is_known = is_known and bits in ((4, 6, 8, 12) if exponent_bits else (8,))
    widths = (exponent_bits, " exponent bits and ", mantissa_bits, " mantissa bits")
    require(is_known, "no format has ", *widths)
    require(1 <= largest <= format.top, "largest is out of range")
    is_whole = 0 < size < 2**40 and size * bits % 8 == 0
    require(is_whole, "a group of ", size, " values of ", bits, " bits does not fill whole bytes")
    return bits


def _encoded(
    x: Tensor,
    noise: Tensor | None,
    size: int,
    exponent_bits: int,
    mantissa_bits: int,
    largest: float,
    shares_exponent: bool,
) -> list[Output]:
    check_rows(x, "x")
    bits = _bits(size, exponent_bits, mantissa_bits, largest)
    *rows, width = x.shape
    require(width % size == 0, "a row of ", width, " values is not groups of ", size)
    check_dtype(noise, torch.float32, "noise")
    check_shape(noise, x.shape, "noise")
    scale = Output((*rows, width // size), torch.uint8 if shares_exponent else torch.float32)
    return [Output((*rows, width * bits // 8), torch.uint8), scale]


def _decoded(
    codes: Tensor,
    scale: Tensor,
    size: int,
    exponent_bits: int,
    mantissa_bits: int,
    largest: float,
    dtype: torch.dtype,
) -> Output:
    check_dtype(codes, torch.uint8, "codes")
    require(codes.dim() > 0, "codes must have at least one dimension")
    check_floats(dtype, "dtype")
    group_bytes = size * _bits(size, exponent_bits, mantissa_bits, largest) // 8
    *rows, width = codes.shape
    require(width % group_bytes == 0, "a row of ", width, " bytes is not groups of ", group_bytes)
    if scale.dtype is not torch.uint8:
        check_dtype(scale, torch.float32, "scale")
    check_shape(scale, (*rows, width // group_bytes), "scale")
    return Output((*rows, width // group_bytes * size), dtype)


encode_floats = Operator(
    f"encode_floats(Tensor x, Tensor? noise, {_FORMAT}, bool shares_exponent) -> (Tensor, Tensor)",
    outputs=_encoded,
    reference=reference.encode_floats,
)
decode_floats = Operator(
    f"decode_floats(Tensor codes, Tensor scale, {_FORMAT}, ScalarType dtype) -> Tensor",
    outputs=_decoded,
    reference=reference.decode_floats,
)


class FloatQuantizerBuilder(OpBuilder):
    """Builds `quantize_float` and `dequantize_float`."""

    NAME = "float_quantizer"
    sources = ("cpu/kernel.cpp",)
    operators = (encode_floats, decode_floats)
