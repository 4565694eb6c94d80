"""The quantizer's operators on a GPU: outputs and tile sizes around the Triton programs.

Groups of up to 16,384 values take one pass, and longer ones two. Groups that end inside a byte take
a further pass to pack.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from triton import JITFunction

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.triton import (
    as_rows,
    contiguous,
    divide_up,
    launch,
    power_of_two,
    warps_for,
)
from opdeck.ops.quantizer import reference

from . import programs

_TILE = 4096
_LONGEST_IN_ONE_PASS = 16384


class _Layout:
    """How the rows of a tensor divide into groups, bytes and programs."""

    def __init__(self, like: Tensor, width: int, bits: int, group_size: int) -> None:
        self.device, self.leading = like.device, tuple(like.shape[:-1])
        self.width, self.bits = width, bits
        self.size = max(1, min(group_size, width))
        self.groups = divide_up(width, self.size)
        self.row_bytes = divide_up(width * bits, 8)
        self.shares_bytes = self.groups > 1 and self.size * bits % 8 != 0
        # Then each group is taken as a row, which saves the programs a division.
        self.flat = like.is_contiguous() and self.groups * self.size == width > 0
        self.flat &= not self.shares_bytes
        self.one_pass = self.size <= _LONGEST_IN_ONE_PASS
        self.block = max(power_of_two(self.size), 4) if self.one_pass else _TILE
        self.pieces = divide_up(self.size, self.block)

    def new(self, *last: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(self.leading + last, dtype=dtype, device=self.device)

    def rows(self, tensor: Tensor) -> tuple[Tensor, int]:
        tensor, stride = as_rows(tensor)
        return tensor, stride // self.groups if self.flat else stride

    def launch(self, program: JITFunction, *args: Any) -> None:
        count = math.prod(self.leading) * self.groups * self.pieces
        groups, width = (1, self.size) if self.flat else (self.groups, self.width)
        in_bytes = (divide_up(values * self.bits, 8) for values in (self.size, width))
        layout = (count, groups, self.pieces, self.size, width, *in_bytes)
        # A thread takes 32 values, so that 4-bit codes fill 16 bytes, unless it has to move them
        # one by one, with an address for each.
        wide = self.size % 16 == width % 16 == 0
        tile = max((_TILE if wide else _TILE // 8) // self.block, 1)
        warps = warps_for(tile * self.block // 2 if wide else tile * self.block * 4)
        args += (layout, tile, self.block)
        # A fused multiply-add would round unlike the reference.
        options = {"num_warps": warps, "enable_fp_fusion": False}
        launch(program, self.device, divide_up(count, tile), *args, **options)


def _layout_of(x: Tensor, bits: int, group_size: int) -> _Layout:
    return _Layout(x, x.shape[-1], bits, group_size)


def group_range(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    layout = _layout_of(x, 8, group_size)
    least, greatest = (layout.new(layout.groups, layout.pieces) for _ in range(2))
    layout.launch(programs.ranges, *layout.rows(x), least, greatest)
    if layout.one_pass:
        return least.squeeze(-1), greatest.squeeze(-1)
    return least.amin(-1), greatest.amax(-1)


def _measure(x: Tensor, layout: _Layout, symmetric: bool) -> tuple[Tensor, Tensor]:
    """The steps and offsets, in a pass of their own. They depend only on each group's range."""
    ends = torch.stack(group_range(x, layout.size), -1).flatten(-2)
    return reference.grid(ends, layout.bits, 2, symmetric)


def quantize(
    x: Tensor, seed: Tensor | None, bits: int, group_size: int, symmetric: bool
) -> tuple[Tensor, Tensor, Tensor]:
    layout = _layout_of(x, bits, group_size)
    if layout.one_pass:
        grid = layout.new(layout.groups), layout.new(layout.groups)
    else:
        grid = _measure(x, layout, symmetric)
    ends = reference.code_range(bits, symmetric)
    return _encode(x, layout, seed, grid, ends, measure=layout.one_pass), *grid


def encode(
    x: Tensor,
    step: Tensor,
    offset: Tensor | None,
    seed: Tensor | None,
    bits: int,
    group_size: int,
    low: int,
    high: int,
) -> Tensor:
    layout = _layout_of(x, bits, group_size)
    grid = step.contiguous(), contiguous(offset)
    return _encode(x, layout, seed, grid, (low, high), measure=False)


def _encode(
    x: Tensor,
    layout: _Layout,
    seed: Tensor | None,
    grid: tuple[Tensor, Tensor | None],
    ends: tuple[int, int],
    measure: bool,
) -> Tensor:
    # Two programs must not write one byte, so groups that share bytes are packed afterwards.
    first = _Layout(x, layout.width, 8, layout.size) if layout.shares_bytes else layout
    codes = first.new(first.row_bytes, dtype=torch.uint8)
    pointers = (*first.rows(x), contiguous(seed), *grid, codes, None, 0)
    first.launch(programs.encode, *pointers, first.bits, *ends, measure)
    if first is layout:
        return codes
    packed = layout.new(layout.row_bytes, dtype=torch.uint8)
    _Layout(x, layout.width, layout.bits, _TILE).launch(programs.pack, codes, packed, layout.bits)
    return packed


def dequantize(
    codes: Tensor,
    step: Tensor,
    offset: Tensor | None,
    bits: int,
    group_size: int,
    width: int,
    signed: bool,
    dtype: torch.dtype,
) -> Tensor:
    layout = _Layout(codes, width, bits, group_size)
    y = layout.new(width, dtype=dtype)
    pointers = (*layout.rows(codes), step.contiguous(), contiguous(offset), y)
    sign = 2 ** (bits - 1) if signed else 0
    layout.launch(programs.decode, *pointers, bits, sign, layout.shares_bytes)
    return y


def fake_quantize(
    x: Tensor, seed: Tensor | None, bits: int, group_size: int, symmetric: bool
) -> Tensor:
    layout = _layout_of(x, bits, group_size)
    y = x.new_empty(x.shape)
    _round_trip(x, y, layout, seed, symmetric)
    return y


def fake_quantize_(
    x: Tensor, seed: Tensor | None, bits: int, group_size: int, symmetric: bool
) -> None:
    rows, _ = as_rows(x)
    _round_trip(rows, rows, _layout_of(rows, bits, group_size), seed, symmetric)
    if rows.data_ptr() != x.data_ptr():
        x.copy_(rows.view(x.shape))


def _round_trip(
    x: Tensor, y: Tensor, layout: _Layout, seed: Tensor | None, symmetric: bool
) -> None:
    grid = (None, None) if layout.one_pass else _measure(x, layout, symmetric)
    pointers = (*layout.rows(x), contiguous(seed), *grid, None, *layout.rows(y))
    ends = reference.code_range(layout.bits, symmetric)
    layout.launch(programs.encode, *pointers, layout.bits, *ends, layout.one_pass)


def typical_calls() -> Iterator[Sample]:
    fp32, bf16, fp16 = (torch.empty(64, 65536, dtype=dtype) for dtype in FLOAT_TYPES)
    seed, step = torch.empty(2, dtype=torch.int64), torch.empty(64, 512)
    yield Sample("fake_quantize", (fp32, None, 8, 128, True), "fake fp32 int8")
    yield Sample("fake_quantize_", (bf16, seed, 4, 128, False), "fake bf16 uint4 stochastic")
    yield Sample("fake_quantize", (fp16, None, 8, _LONGEST_IN_ONE_PASS, False), "fake fp16 long")
    yield Sample("quantize", (bf16[:, :4160], None, 8, 128, False), "bf16 uint8 sliced")
    yield Sample("quantize", (fp32, None, 8, 65536, True), "fp32 int8 whole rows")
    yield Sample("quantize", (fp16, None, 2, 3, False), "fp16 uint2 unaligned")
    for bits in (8, 4):
        yield Sample("quantize", (bf16, None, bits, 128, True), f"bf16 int{bits}")
        codes = torch.empty(64, 8192 * bits, dtype=torch.uint8)
        args = (codes, step, None, bits, 128, 65536, True, torch.bfloat16)
        yield Sample("dequantize", args, f"bf16 int{bits}")
