"""Packs codes into the block types of blocks.py, provided that the type holds them exactly."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck.ops.linear.packings.compact import bytes_of
from opdeck.ops.linear.packings.layout import TILE
from opdeck.ops.linear.packings.schemes import TABLES, Levels, Scales
from opdeck.ops.repack.operators import repack_blocks
from opdeck.ops.repack.plan import Bit, Item, Plan
from opdeck.quantization.formats.gguf.blocks import BLOCK_TYPES, BlockType, Number

from .groups import Groups

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # by their bytes


class Packer(NamedTuple):
    """Packs one block type.

    Its numbers are laid out in whole bytes, and `plan` moves their bits.
    """

    block: BlockType
    codes: Sequence[int]  # every code that it can store, in ascending order
    multiples: Sequence[int]  # the same for its scales, if they are multiples of a unit
    plan: Plan

    def numbers(self, groups: Groups) -> list[Tensor] | None:
        """The codes, scales, offsets and units. None if this type cannot hold those values."""
        scheme = self.block.scheme
        source = groups if scheme.has_offset else groups.signed
        if source is None or scheme.has_offset != (source.offset is not None):
            return None
        if (source := source.in_groups_of(self.block.group_size)) is None:
            return None
        if (codes := self._codes(source)) is None or (scales := self._scales(source)) is None:
            return None
        return [codes, *scales]

    def pack(self, numbers: Sequence[Tensor]) -> Tensor:
        """The raw blocks, as uint8 `[rows, bytes]`, from the result of `numbers`."""
        rows, blocks = len(numbers[0]), numbers[0][0].numel() // len(self.block.codes)
        source = torch.cat([bytes_of(each).view(rows, blocks, -1) for each in numbers], -1)
        tiles = source.new_empty(-(-rows // TILE), TILE * blocks * self.block.nbytes)
        repack_blocks(tiles, source.flatten(1), torch.arange(rows, device="cpu"), *self.plan)
        items = tiles.view(_INTEGERS[_item_bytes(self.block)]).unflatten(1, (-1, TILE))
        return items.mT.contiguous().flatten(0, 1)[:rows].view(torch.uint8)

    def _codes(self, groups: Groups) -> Tensor | None:
        levels, bits = self.block.scheme.levels, self.block.bits
        if levels in TABLES:
            return _positions(groups, TABLES[levels])
        middle = 2 ** (bits - 1) if levels is Levels.SIGNED else 0
        if not groups.within(self.codes[0] - middle, self.codes[-1] - middle):
            return None
        return groups.levels if bits == 8 else groups.levels + middle

    def _scales(self, groups: Groups) -> list[Tensor] | None:
        scheme = self.block.scheme
        if scheme.scales is Scales.POWERS:
            fraction, exponent = groups.scale.frexp()
            is_exact = ((fraction == 0.5) & (exponent >= -127) & (exponent < 128)).all()
            return [(exponent + 127).to(torch.uint8)] if is_exact else None
        if scheme.scales is Scales.FLOAT16:
            floats = [each for each in (groups.scale, groups.offset) if each is not None]
            halves = [each.half() for each in floats]
            return halves if all(map(torch.equal, floats, map(Tensor.float, halves))) else None
        units, multiples = [], []
        for which in range(scheme.units):
            if (found := groups.as_multiples(which, self.multiples[0], self.multiples[-1])) is None:
                return None
            units.append(found[0])
            multiples.append(found[1])
        return [*multiples, *units]


@functools.cache
def packers() -> dict[str, Packer]:
    """A packer for each block type, by name, from the smallest type to the largest."""
    blocks = {kind: describe() for kind, describe in BLOCK_TYPES.items()}
    kinds = sorted(blocks, key=lambda kind: blocks[kind].nbytes / len(blocks[kind].codes))
    return {kind: _packer(blocks[kind]) for kind in kinds}


def _packer(block: BlockType) -> Packer:
    sources: dict[int | None, Bit] = {}  # for each bit of the block, one among the numbers
    length = 0  # of the numbers, in bits
    for number in (*block.codes, *block.scales, *block.offsets, *block.units):
        for place, bit in enumerate(number, length):
            sources.setdefault(bit.source, Bit(place, bit.is_inverted))
        length += max(len(number), 8)
    bits, step = [sources[place] for place in range(8 * block.nbytes)], 8 * _item_bytes(block)
    items = (Item(bits[start : start + step]) for start in range(0, len(bits), step))
    unsigned = _values(block.scales[0]) if block.units else []
    multiples = sorted(value - 256 * (value > 127) for value in unsigned)
    return Packer(block, _values(block.codes[0]), multiples, Plan.of(length // 8, items))


def _item_bytes(block: BlockType) -> int:
    return math.gcd(block.nbytes, max(_INTEGERS))


def _values(number: Number) -> list[int]:
    """Every unsigned value that the number's bits can take."""
    places, values = sorted({bit.source for bit in number if bit.source is not None}), []
    for choice in itertools.product((0, 1), repeat=len(places)):
        stored: dict[int | None, int] = {None: 0, **dict(zip(places, choice, strict=True))}
        bits = (stored[bit.source] ^ bit.is_inverted for bit in number)
        values.append(sum(bit << place for place, bit in enumerate(bits)))
    return sorted(values)


def _positions(groups: Groups, table: Sequence[int]) -> Tensor | None:
    """Each level's index in the table, or None if the table lacks one."""
    if not groups.within(min(table), max(table)):
        return None
    places = [table.index(level) if level in table else 255 for level in range(-128, 128)]
    lookup = torch.tensor(places, dtype=torch.uint8, device=groups.levels.device)
    for rows in (groups.levels[:1], groups.levels):  # most weights fail in their first row
        if (positions := lookup[rows.int() + 128]).max() == 255:
            return None
    return positions
