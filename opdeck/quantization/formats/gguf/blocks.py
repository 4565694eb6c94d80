"""GGUF's common block types, each described by the position of every bit in a block.

From such a description `repacking_of` derives a plan for the `repack` op, which moves the bits into
a compact packing. writing/packing.py derives the opposite plan.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opdeck.ops.linear.packings.layout import BLOCK
from opdeck.ops.linear.packings.schemes import Levels, Scales, Scheme
from opdeck.ops.repack.plan import Bit, Item, Plan

Number = list[Bit]  # from the lowest bit up

_ZERO = Bit(None)
# The bits that are all set in a scale which is not finite, by the scale's width.
_NOT_FINITE = {16: 0x7C00, 8: 0xFF}


class BlockType(NamedTuple):
    """The numbers in one block, each as the list of source bits that make it up when packed."""

    nbytes: int
    scheme: Scheme
    codes: Sequence[Number]
    scales: Sequence[Number]
    offsets: Sequence[Number] = ()
    units: Sequence[Number] = ()

    @property
    def bits(self) -> int:
        return len(self.codes[0])

    @property
    def group_size(self) -> int:
        return len(self.codes) // len(self.scales)


def _numbers(at: int, count: int, width: int, run: int = 1) -> list[Number]:
    """`count` numbers of `width` bits, starting at byte `at`.

    Numbers narrower than a byte fill the low bits of `run` consecutive bytes, then the next higher
    bits of the same bytes, and so on.
    """
    if width >= 8:
        starts = [8 * at + index * width for index in range(count)]
    else:
        in_run = run * 8 // width
        places = (divmod(index, in_run) for index in range(count))
        starts = [8 * (at + runs * run + i % run) + i // run * width for runs, i in places]
    return [[Bit(start + bit) for bit in range(width)] for start in starts]


def _halves(*places: int) -> list[Number]:
    """The fp16 numbers at those byte offsets."""
    return [_numbers(at, 1, 16)[0] for at in places]


def _joined(low: Sequence[Number], high: Sequence[Number]) -> list[Number]:
    return [first + second for first, second in zip(low, high, strict=True)]


def _padded(numbers: Sequence[Number], width: int) -> list[Number]:
    return [number + [_ZERO] * (width - len(number)) for number in numbers]


def _centered(numbers: Sequence[Number], width: int) -> list[Number]:
    """Subtracts half its range from each unsigned number, giving two's complement."""
    return [low + [~top] * (width - len(low)) for *low, top in numbers]


def _top_inverted(number: Number) -> Number:
    """Flips the top bit, which negates a float and turns two's complement into a signed code."""
    return [*number[:-1], ~number[-1]]


def _small(
    nbytes: int, levels: Levels, codes: Sequence[Number], offsets: Sequence[Number] = ()
) -> BlockType:
    """A block of 32 codes after one fp16 scale."""
    return BlockType(nbytes, Scheme(levels, Scales.FLOAT16), codes, _halves(0), offsets)


def _nibbles(at: int) -> list[Number]:
    return _numbers(at, 32, 4, 16)


def _five_bits(at: int) -> list[Number]:
    return _joined(_nibbles(at + 4), _numbers(at, 32, 1))


def _with_minima(
    nbytes: int, codes: Sequence[Number], multiples: Sequence[Number], units_at: int
) -> BlockType:
    """A K-quant block whose groups each have a scale and a minimum, which is subtracted.

    `multiples` holds the scales and then the minima, as multiples of two fp16 units at `units_at`.
    """
    scale_unit, minimum_unit = _halves(units_at, units_at + 2)
    multiples, groups = _padded(multiples, 8), len(multiples) // 2
    scheme, units = Scheme(Levels.OFFSETS, Scales.MULTIPLES), [scale_unit]
    units.append(_top_inverted(minimum_unit))
    return BlockType(nbytes, scheme, codes, multiples[:groups], multiples[groups:], units)


def _six_bit_multiples() -> list[Number]:
    """The eight 6-bit scales and then the eight minima of Q4_K and Q5_K.

    The first four of each have a byte of their own, whose top two bits belong to the last four.
    """
    octets, nibbles = _numbers(4, 8, 8), _numbers(12, 8, 4, 4)
    early, late = [each[:6] for each in octets], _joined(nibbles, [each[6:] for each in octets])
    return early[:4] + late[:4] + early[4:] + late[4:]


def _q3_k() -> BlockType:
    levels = _centered(_joined(_numbers(32, 256, 2, 32), _numbers(0, 256, 1, 32)), 4)
    multiples = _centered(_joined(_numbers(96, 16, 4, 8), _numbers(104, 16, 2, 4)), 8)
    scheme, codes = Scheme(Levels.SIGNED, Scales.MULTIPLES), list(map(_top_inverted, levels))
    return BlockType(110, scheme, codes, multiples, units=_halves(108))


def _q5_k() -> BlockType:
    codes = _joined(_numbers(48, 256, 4, 32), _numbers(16, 256, 1, 32))
    return _with_minima(176, codes, _six_bit_multiples(), 0)


def _q6_k() -> BlockType:
    codes = _joined(_numbers(0, 256, 4, 64), _numbers(128, 256, 2, 32))
    scheme = Scheme(Levels.SIGNED, Scales.MULTIPLES)
    return BlockType(210, scheme, codes, _numbers(192, 16, 8), units=_halves(208))


def _iq4_xs() -> BlockType:
    multiples = _centered(_joined(_numbers(4, 8, 4), _numbers(2, 8, 2)), 8)
    scheme = Scheme(Levels.IQ4, Scales.MULTIPLES)
    return BlockType(136, scheme, _numbers(8, 256, 4, 16), multiples, units=_halves(0))


# Codes keep their width in memory, except that 2-bit and 3-bit codes take 4 bits.
BLOCK_TYPES: dict[str, Callable[[], BlockType]] = {
    "Q4_0": lambda: _small(18, Levels.SIGNED, _nibbles(2)),
    "Q4_1": lambda: _small(20, Levels.OFFSETS, _nibbles(4), _halves(2)),
    "Q5_0": lambda: _small(22, Levels.SIGNED, _five_bits(2)),
    "Q5_1": lambda: _small(24, Levels.OFFSETS, _five_bits(4), _halves(2)),
    "Q8_0": lambda: _small(34, Levels.SIGNED, _numbers(2, 32, 8)),
    "Q2_K": lambda: _with_minima(
        84, _padded(_numbers(16, 256, 2, 32), 4), _numbers(0, 32, 4, 16), 80
    ),
    "Q3_K": _q3_k,
    "Q4_K": lambda: _with_minima(144, _numbers(16, 256, 4, 32), _six_bit_multiples(), 0),
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": lambda: _small(18, Levels.IQ4, _nibbles(2)),
    "IQ4_XS": _iq4_xs,
    "MXFP4": lambda: BlockType(
        17, Scheme(Levels.FP4, Scales.POWERS), _nibbles(1), _numbers(0, 1, 8)
    ),
}


class Repacking(NamedTuple):
    scheme: Scheme
    bits: int
    group_size: int
    plan: Plan


@functools.cache
def repacking_of(kind: str) -> Repacking:
    """How that block type is repacked. The plan's items are in the order of packings/compact.py."""
    block = BLOCK_TYPES[kind]()
    items = [Item(unit, _NOT_FINITE[len(unit)]) for unit in block.units]
    for first in range(0, len(block.codes), BLOCK):
        groups = slice(first // block.group_size, (first + BLOCK) // block.group_size)
        for number in (*block.scales[groups], *block.offsets[groups]):
            items.append(Item(number, 0 if block.units else _NOT_FINITE[len(number)]))
        items.extend(map(Item, _lines(block.codes[first : first + BLOCK])))
    return Repacking(block.scheme, block.bits, block.group_size, Plan.of(block.nbytes, items))


def _lines(codes: Sequence[Number]) -> list[Number]:
    """The four bytes that one row contributes to each line of a tile, for a block of 32 codes."""

    def line(quads: Sequence[int], part: slice) -> Number:
        columns = ([codes[4 * quad + column][part] for quad in quads] for column in range(4))
        return [bit for column in columns for piece in column for bit in piece]

    if (bits := len(codes[0])) == 8:
        return [line([quad], slice(8)) for quad in range(8)]
    lines = [line([quad, quad + 4], slice(4)) for quad in range(4)]
    if high_bits := bits - 4:
        step = 8 // high_bits
        lines += [line(range(first, first + step), slice(4, bits)) for first in range(0, 8, step)]
    return lines
