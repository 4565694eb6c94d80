"""The 8-bit format of blocks.py. A row of values is a block, and its offset is in a column."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.optimizers import blocks

_BLOCK = tl.constexpr(blocks.BLOCK)
_BASE_BITS, _BASE_SHIFT = tl.constexpr(blocks.BASE_BITS), tl.constexpr(blocks.BASE_SHIFT)
_BASE_MASK = tl.constexpr(2**blocks.BASE_BITS - 1)
_FEWEST, _MOST = tl.constexpr(blocks.FEWEST_DROPPED), tl.constexpr(blocks.MOST_DROPPED)
_SPARE_CODES, _INFINITY = tl.constexpr(blocks.SPARE_CODES), tl.constexpr(blocks.INFINITY)
_NEGLIGIBLE, _NEGLIGIBLE_SIGNED = map(tl.constexpr, blocks.NEGLIGIBLE)
_FOR_NEGLIGIBLE = tl.constexpr(blocks.DROPPED_FOR_NEGLIGIBLE)
_IDLE, _FOR_IDLE = tl.constexpr(blocks.IDLE), tl.constexpr(blocks.DROPPED_FOR_IDLE)
_BY_STEP, _BY_PLACE, _RUN = map(tl.constexpr, (blocks.BY_STEP, blocks.BY_PLACE, 2**blocks.RUN_BITS))
_FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, blocks.MIXERS)
_LAST_STEP, _STEP_AFTER_LAST = map(tl.constexpr, (blocks.LAST_STEP, blocks.STEP_AFTER_LAST))


@triton.jit
def next_step(taken):
    return tl.where(taken >= _LAST_STEP, _STEP_AFTER_LAST, taken + 1)


@triton.jit
def decode(code, offset, SIGNED: tl.constexpr):
    field, base = offset >> _BASE_BITS, (offset & _BASE_MASK) << _BASE_SHIFT
    dropped = tl.where(field == 0, _BASE_SHIFT, field + (_FEWEST - 1))
    if SIGNED:
        bits = (base + ((code & 127) << dropped)) | (code >> 7) << 31
        bits = tl.where((code & 127) == 0, 0, bits)
    else:
        bits = tl.where(code == tl.where(field == 0, 256, 0), 0, base + (code << dropped))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def encode(values, divisor, mask, step, SIGNED: tl.constexpr, DIVIDED: tl.constexpr):
    """The codes and the offsets."""
    bits = tl.where(mask, _magnitude(values), 0)
    base, dropped = _window(bits, divisor, SIGNED, DIVIDED)
    code = (bits - base + (_dither(step) >> (31 - dropped))) >> dropped
    if SIGNED:
        code = tl.maximum(code, 0) + tl.where(values < 0, 128, 0)
    else:
        code = tl.maximum(code, tl.minimum(bits, 1))
    offset = (dropped - (_FEWEST - 1)) << _BASE_BITS | base >> _BASE_SHIFT
    return code.to(tl.uint8), offset.to(tl.int16)


@triton.jit
def _magnitude(values):
    return tl.minimum(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0x7FC00000)


@triton.jit
def _window(bits, divisor, SIGNED: tl.constexpr, DIVIDED: tl.constexpr):
    HIGHEST: tl.constexpr = 127 if SIGNED else 255
    REACH: tl.constexpr = HIGHEST - _SPARE_CODES
    NEGLIGIBLE: tl.constexpr = _NEGLIGIBLE_SIGNED if SIGNED else _NEGLIGIBLE
    top = tl.max(bits, 1, keep_dims=True)
    most = tl.where(bits < NEGLIGIBLE, REACH << _FOR_NEGLIGIBLE, 0x7FFFFFFF)
    if DIVIDED:
        most = tl.where(bits - _IDLE < _magnitude(divisor) >> 1, REACH << _FOR_IDLE, most)
    span = tl.max(tl.where(bits == 0, 0, tl.minimum(top - bits, most)), 1, keep_dims=True)
    dropped = tl.full(top.shape, _FEWEST, tl.int32)
    for tried in tl.static_range(_FEWEST, _MOST):
        dropped += (span > (REACH << tried)).to(tl.int32)
    dropped = tl.minimum(dropped, tl.where(top > _INFINITY, _MOST - 1, _MOST))
    one = tl.full(top.shape, 1, tl.int32)
    unit = one << tl.maximum(dropped, _BASE_SHIFT)
    return (tl.maximum(top - (one * HIGHEST << dropped), 0) + unit - 1) & -unit, dropped


@triton.jit
def _dither(step):
    number = step.to(tl.int64).to(tl.uint32)
    start = number // _RUN
    start = (start ^ (start >> 15)) * _FIRST_MIXER
    start = (start ^ (start >> 15)) * _SECOND_MIXER + number % _RUN * _BY_STEP
    places = tl.arange(0, _BLOCK)[None, :].to(tl.uint32)
    return ((places * _BY_PLACE + start) >> 1).to(tl.int32)
