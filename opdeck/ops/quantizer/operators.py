"""The quantizer's operators."""

from typing import Any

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
from opdeck.op_builder.sharding import along_rows

from . import reference, sharding

_OWN_GRID = "Tensor? seed, int bits, int group_size, bool symmetric"


def _parts(like: Tensor, width: int, bits: int, group_size: int) -> tuple[Output, Output, Output]:
    """Codes, steps and offsets. This arithmetic puts no condition on a symbolic size."""
    require(bits in (2, 4, 8), "bits must be 2, 4 or 8, not ", bits)
    require(group_size > 0, "group_size must be positive, not ", group_size)
    require(width >= 0, "width must not be negative, but is ", width)
    per_group = Output((*like.shape[:-1], (width + group_size - 1) // group_size), torch.float32)
    return Output((*like.shape[:-1], (width * bits + 7) // 8), torch.uint8), per_group, per_group


def _check_like(expected: Output, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        check_dtype(tensor, expected.dtype, name)
        check_shape(tensor, expected.shape, name)


def _quantized(
    x: Tensor, seed: Tensor | None, bits: int, size: int, *_: object
) -> tuple[Output, ...]:
    check_rows(x, "x")
    parts = _parts(x, x.shape[-1], bits, size)
    _check_like(Output((2,), torch.int64), seed=seed)
    return parts


def _like_x(x: Tensor, *rest: Any) -> Tensor:
    _quantized(x, *rest)
    return x


def _in_place(x: Tensor, *rest: Any) -> None:
    _quantized(x, *rest)
    if x.is_contiguous():
        return
    *rows, (width, last_stride) = zip(x.shape, x.stride(), strict=True)
    row_extent = width if last_stride == 1 else 1
    rows_overlap = any(size > 1 and stride < row_extent for size, stride in rows)
    overlaps = rows_overlap or (width > 1 and last_stride == 0)
    require(not overlaps, "x cannot be written in place, since some of its elements share memory")


def _encoded(
    x: Tensor,
    step: Tensor,
    offset: Tensor | None,
    seed: Tensor | None,
    bits: int,
    group_size: int,
    low: int,
    high: int,
) -> Output:
    codes, per_group, _ = _quantized(x, seed, bits, group_size)
    fits = -(2 ** (bits - 1)) <= low <= high < 2 ** (bits - (low < 0))
    require(fits, "codes from ", low, " to ", high, " do not fit ", bits, " bits")
    _check_like(per_group, step=step, offset=offset)
    return codes


def _decoded(
    codes: Tensor,
    step: Tensor,
    offset: Tensor | None,
    bits: int,
    group_size: int,
    width: int,
    signed: bool,
    dtype: torch.dtype,
) -> Output:
    check_dtype(codes, torch.uint8, "codes")
    require(codes.dim() > 0, "codes must have at least one dimension")
    packed, per_group, _ = _parts(codes, width, bits, group_size)
    check_shape(codes, packed.shape, "codes")
    _check_like(per_group, step=step, offset=offset)
    check_floats(dtype, "dtype")
    return Output((*codes.shape[:-1], width), dtype)


quantize = Operator(
    f"quantize(Tensor x, {_OWN_GRID}) -> (Tensor, Tensor, Tensor)",
    outputs=_quantized,
    reference=reference.quantize,
    sharding=lambda args: sharding.between_groups(args, args.bits),
)
fake_quantize = Operator(
    f"fake_quantize(Tensor x, {_OWN_GRID}) -> Tensor",
    outputs=_like_x,
    reference=reference.fake_quantize,
    saves=(),
    backward=lambda call, grad: {"x": grad},
    sharding=sharding.between_groups,
)
fake_quantize_ = Operator(
    f"fake_quantize_(Tensor(a!) x, {_OWN_GRID}) -> ()",
    outputs=_in_place,
    reference=reference.fake_quantize_,
)
dequantize = Operator(
    "dequantize(Tensor codes, Tensor step, Tensor? offset, int bits, int group_size,"
    " int width, bool signed, ScalarType dtype) -> Tensor",
    outputs=_decoded,
    reference=reference.dequantize,
    sharding=along_rows("codes", "step", "offset"),
)
group_range = Operator(
    "group_range(Tensor x, int group_size) -> (Tensor, Tensor)",
    outputs=lambda x, group_size: _quantized(x, None, 8, group_size)[1:],
    reference=reference.group_range,
    sharding=along_rows("x"),
)
encode = Operator(
    "encode(Tensor x, Tensor step, Tensor? offset, Tensor? seed, int bits, int group_size,"
    " int low, int high) -> Tensor",
    outputs=_encoded,
    reference=reference.encode,
    sharding=along_rows("x", "step", "offset"),
)


class QuantizerBuilder(OpBuilder):
    """Builds `quantize`, `dequantize`, `fake_quantize` and `fake_quantize_`.

    In its operators a value is `code * step + offset`, where `step` is a group's fp32 scale. A
    `seed` of two int64 values asks for stochastic rounding. `group_range` and `encode` are the two
    halves of `quantize`, for callers that choose the scale themselves.
    """

    NAME = "quantizer"
    sources = ("cpu/kernel.cpp",)
    operators = (quantize, fake_quantize, fake_quantize_, dequantize, group_range, encode)
