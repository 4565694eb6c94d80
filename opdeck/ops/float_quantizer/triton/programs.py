"""The programs that encode and decode small floats."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import (
    load,
    program,
    store,
)


@triton.jit
def _power(biased):
    """2**(biased - 127), for 0 to 254."""
    return tl.where(biased == 0, 1 << 22, biased << 23).to(tl.float32, bitcast=True)


@triton.jit
def _code_of(value, noise, largest, F: tl.constexpr):
    MANTISSA: tl.constexpr = F[1]
    size = tl.minimum(tl.abs(value), largest)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127 + F[2])
    exact = size * ((254 + MANTISSA - exponent) << 23).to(tl.float32, bitcast=True)
    if noise is None:
        steps = (exact + 8388608.0).to(tl.int32, bitcast=True) & 0x7FFFFF  # 2**23 rounds to even
    else:
        steps = exact.to(tl.int32)
        steps += (noise < exact - steps).to(tl.int32)
    code = tl.minimum(((exponent - 127 - F[2]) << MANTISSA) + steps, F[4])
    is_negative = value.to(tl.int32, bitcast=True) < 0
    if F[5]:
        return tl.where(is_negative, -code, code) & 255
    else:
        return code + tl.where(is_negative, 1 << (F[0] - 1), 0)


@triton.jit(do_not_specialize=["groups"])
def encode(
    x, noise, codes, scales, groups, size, largest,
    F: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """F: bits, mantissa bits, least and greatest exponent, last code, integer, codes a word."""
    PER: tl.constexpr = F[6]
    BYTES: tl.constexpr = PER * F[0] // 8
    group = program() * ROWS + tl.arange(0, ROWS)[:, None]
    top = tl.zeros((ROWS, 1), tl.int32)
    for start in range(0, size, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        value = load(x + group * size + column, (group < groups) & (column < size))
        top = tl.maximum(
            top, tl.max(value.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
        )
    is_non_finite = top >= 0x7F800000
    if scales.dtype.element_ty == tl.uint8:
        biased = tl.minimum(tl.maximum((top >> 23) - F[3], 0), 254)
        tl.store(scales + group, tl.where(is_non_finite, 255, biased).to(tl.uint8), group < groups)
        factor = _power(254 - biased)
    else:
        factor = tl.maximum(tl.div_rn(top.to(tl.float32, bitcast=True), largest), 2.0**-126)
        tl.store(scales + group, tl.where(is_non_finite, float("nan"), factor), group < groups)
    for start in range(0, size, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        at, mask = group * size + column, (group < groups) & (column < size)
        value = load(x + at, mask)
        if scales.dtype.element_ty == tl.uint8:
            value *= factor
        else:
            value = tl.div_rn(value, tl.broadcast_to(factor, (ROWS, BLOCK)))
        value = tl.where(is_non_finite, 0.0, value)
        if noise is None:
            code = _code_of(value, None, largest, F)
        else:
            code = _code_of(value, load(noise + at, mask), largest, F)
        shifts = (tl.arange(0, PER) * F[0])[None, None, :]
        word = tl.sum(tl.reshape(code, (ROWS, BLOCK // PER, PER)) << shifts, 2)
        place = start // PER + tl.arange(0, BLOCK // PER)[None, :]
        for n in tl.static_range(BYTES):
            to = codes + (group * (size // PER) + place) * BYTES + n
            tl.store(to, (word >> 8 * n).to(tl.uint8), (group < groups) & (place < size // PER))


@triton.jit
def _value_of(code, F: tl.constexpr):
    MANTISSA: tl.constexpr = F[1]
    if F[5]:
        return ((code << 24) >> 24).to(tl.float32) * (1 / 64)
    else:
        size = code & ((1 << (F[0] - 1)) - 1)
        normal = (size << (23 - MANTISSA)) + ((126 + F[2]) << 23)
        subnormal = (size.to(tl.float32) * 2.0 ** (F[2] - MANTISSA)).to(tl.int32, bitcast=True)
        bits = tl.where(size < (1 << MANTISSA), subnormal, normal)
        is_infinite = (size == F[4] + 1) & ((size & ((1 << MANTISSA) - 1)) == 0)
        bits = tl.where(size > F[4], tl.where(is_infinite, 0x7F800000, 0x7FC00000), bits)
        return (bits | (code >> (F[0] - 1)) << 31).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["groups"])
def decode(
    codes, scales, y, groups, size, F: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    PER: tl.constexpr = F[6]
    BYTES: tl.constexpr = PER * F[0] // 8
    group = program() * ROWS + tl.arange(0, ROWS)[:, None]
    scale = tl.load(scales + group, group < groups, other=0)
    if scales.dtype.element_ty == tl.uint8:
        scale = tl.where(scale == 255, float("nan"), _power(scale.to(tl.int32)))
    for start in range(0, size, BLOCK):
        place = start // PER + tl.arange(0, BLOCK // PER)[None, :]
        word = tl.zeros((ROWS, BLOCK // PER), tl.int32)
        for n in tl.static_range(BYTES):
            at = codes + (group * (size // PER) + place) * BYTES + n
            word += (
                tl.load(at, (group < groups) & (place < size // PER), other=0).to(tl.int32) << 8 * n
            )
        fields = (word[:, :, None] >> (tl.arange(0, PER) * F[0])[None, None, :]) & ((1 << F[0]) - 1)
        column = start + tl.arange(0, BLOCK)[None, :]
        value = _value_of(tl.reshape(fields, (ROWS, BLOCK)), F) * scale
        store(y + group * size + column, value, (group < groups) & (column < size))
