"""The quantizer's programs, which mirror reference.py step for step.

Each group is cut into `pieces` of at most BLOCK values, and a program takes TILE pieces. A group
that fits in one piece is measured and rounded in one pass. `layout` is what `_locate` unpacks.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import load, program, store
from opdeck.ops.quantizer import reference

_LARGEST_SPAN = tl.constexpr(reference.LARGEST_SPAN)
_INFINITY = tl.constexpr(float("inf"))
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves no bits below one


@triton.jit
def _locate(layout, TILE: tl.constexpr, BLOCK: tl.constexpr):
    """The pieces' numbers, groups and whether they exist; their values' rows, columns and mask."""
    count, groups, pieces, size, width, _, _ = layout
    piece = program() * TILE + tl.arange(0, TILE)
    group = piece // pieces
    first = group % groups * size
    column = (first + piece % pieces * BLOCK)[:, None] + tl.arange(0, BLOCK)[None, :]
    mask = (piece < count)[:, None] & (column < tl.minimum(first + size, width)[:, None])
    return piece, group, piece < count, (group // groups)[:, None], column, mask


@triton.jit
def _locate_bytes(piece, layout, BYTES: tl.constexpr):
    """The columns and mask of the pieces' packed codes, where each group starts a byte."""
    count, groups, pieces, _, _, group_bytes, row_bytes = layout
    first = piece // pieces % groups * group_bytes
    end = tl.minimum(first + group_bytes, row_bytes)
    column = (first + piece % pieces * BYTES)[:, None] + tl.arange(0, BYTES)[None, :]
    return column, (piece < count)[:, None] & (column < end[:, None])


@triton.jit
def _finite_or_nan(values, judge):
    return tl.where(judge < _INFINITY, values, float("nan"))


@triton.jit
def _range(values, mask):
    # A GPU's minimum and maximum pass over a NaN, so it goes in as an infinity.
    values = tl.where(tl.abs(values) < _INFINITY, values, _INFINITY)
    least = tl.min(tl.where(mask, values, _INFINITY), 1)
    greatest = tl.max(tl.where(mask, values, -_INFINITY), 1)
    return _finite_or_nan(least, greatest), _finite_or_nan(greatest, greatest)


@triton.jit
def find_grid(values, mask, LOW: tl.constexpr, HIGH: tl.constexpr):
    if LOW < 0:
        # Compared as integers, magnitudes keep their order, and infinity and NaN come out on top.
        magnitudes = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        span = tl.max(magnitudes, 1).to(tl.float32, bitcast=True)
        least = tl.zeros_like(span)
    else:
        least, greatest = _range(values, mask)
        span = greatest - least
    step = tl.div_rn(tl.minimum(span, _LARGEST_SPAN), tl.full(span.shape, HIGH, tl.float32))
    return _finite_or_nan(step, span), least


@triton.jit
def _read_grid(step, offset, group, exists):
    steps = load(step + group, exists)
    return steps, tl.zeros_like(steps) if offset is None else load(offset + group, exists)


@triton.jit
def _mix(state):
    state = (state ^ (state >> 16)) * 0x7FEB352D
    state = (state ^ (state >> 15)) * 0x846CA68B
    return state ^ (state >> 16)


@triton.jit
def round_to_codes(values, steps, offsets, seed, position, LOW: tl.constexpr, HIGH: tl.constexpr):
    values = tl.div_rn(values - offsets[:, None], tl.where(steps == 0, _INFINITY, steps)[:, None])
    values = tl.minimum(tl.maximum(tl.where(values == values, values, 0.0), LOW * 1.0), HIGH * 1.0)
    codes = (values + _ROUNDER) - _ROUNDER
    if seed is not None:
        floor = tl.where(codes > values, codes - 1, codes)
        state = _mix(position.to(tl.uint32) + tl.load(seed).to(tl.uint32))
        noise = (_mix(state ^ tl.load(seed + 1).to(tl.uint32)) >> 8).to(tl.float32) * 2.0**-24
        codes = tl.where(noise < values - floor, floor + 1, floor)
    return codes


@triton.jit
def _store_codes(codes, fields, piece, row, layout, BITS: tl.constexpr):
    PER_BYTE: tl.constexpr = 8 // BITS
    BYTES: tl.constexpr = fields.shape[1] // PER_BYTE
    if BITS < 8:
        fields = tl.reshape(fields & (2**BITS - 1), (fields.shape[0], BYTES, PER_BYTE))
        fields = tl.sum(fields << (tl.arange(0, PER_BYTE) * BITS)[None, None, :], 2)
    column, mask = _locate_bytes(piece, layout, BYTES)
    tl.store(codes + row * layout[6] + column, fields.to(tl.uint8), mask)


@triton.jit
def ranges(x, x_stride, least, greatest, layout, TILE: tl.constexpr, BLOCK: tl.constexpr):
    """Of each piece. One that lies past the end of a short last group gives (inf, -inf)."""
    piece, _, exists, row, column, mask = _locate(layout, TILE, BLOCK)
    low, high = _range(load(x + row * x_stride + column, mask), mask)
    tl.store(least + piece, low, exists)
    tl.store(greatest + piece, high, exists)


@triton.jit
def encode(
    x,
    x_stride,
    seed,
    step,
    offset,
    codes,
    y,
    y_stride,
    BITS: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    MEASURE: tl.constexpr,
    layout,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Writes packed `codes`, or the values that they stand for to `y`, which may be `x`.

    `step` and `offset` are outputs, if wanted, under MEASURE, and otherwise inputs.
    """
    piece, group, exists, row, column, mask = _locate(layout, TILE, BLOCK)
    values = load(x + row * x_stride + column, mask)
    if MEASURE:
        steps, offsets = find_grid(values, mask, LOW, HIGH)
        if step is not None:
            tl.store(step + group, steps, exists)
            tl.store(offset + group, offsets, exists)
    else:
        steps, offsets = _read_grid(step, offset, group, exists)
    rounded = round_to_codes(values, steps, offsets, seed, row * layout[4] + column, LOW, HIGH)
    if y is None:
        fields = (rounded + _ROUNDER).to(tl.int32, bitcast=True)  # its low byte is the code
        _store_codes(codes, tl.where(mask, fields, 0), piece, row, layout, BITS)
    else:
        store(y + row * y_stride + column, rounded * steps[:, None] + offsets[:, None], mask)


@triton.jit
def pack(loose, codes, BITS: tl.constexpr, layout, TILE: tl.constexpr, BLOCK: tl.constexpr):
    """From one code a byte, for groups that share bytes."""
    piece, _, _, row, column, mask = _locate(layout, TILE, BLOCK)
    fields = tl.load(loose + row * layout[4] + column, mask, other=0).to(tl.int32)
    _store_codes(codes, fields, piece, row, layout, BITS)


@triton.jit
def decode(
    codes,
    codes_stride,
    step,
    offset,
    y,
    BITS: tl.constexpr,
    SIGN: tl.constexpr,
    SHARED_BYTES: tl.constexpr,
    layout,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    PER_BYTE: tl.constexpr = 8 // BITS
    piece, group, exists, row, column, mask = _locate(layout, TILE, BLOCK)
    if SHARED_BYTES:
        fields = tl.load(codes + row * codes_stride + column // PER_BYTE, mask, other=0)
        fields = fields.to(tl.int32) >> (column % PER_BYTE * BITS).to(tl.int32)
    else:
        at, there = _locate_bytes(piece, layout, BLOCK // PER_BYTE)
        fields = tl.load(codes + row * codes_stride + at, there, other=0).to(tl.int32)
        if BITS < 8:
            fields = fields[:, :, None] >> (tl.arange(0, PER_BYTE) * BITS)[None, None, :]
            fields = tl.reshape(fields, (TILE, BLOCK))
    steps, offsets = _read_grid(step, offset, group, exists)
    values = (((fields & (2**BITS - 1)) ^ SIGN) - SIGN).to(tl.float32)
    store(y + row * layout[4] + column, values * steps[:, None] + offsets[:, None], mask)
