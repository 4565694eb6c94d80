"""How the bits of a row's block move to their places in a tile.

A block is read as little-endian 32-bit words, the last one filled up with zeros. It becomes a list
of items of 1, 2 or 4 bytes. A tile has the first item of each of its 16 rows, then the second, and
so on, block after block.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Bit(NamedTuple):
    source: int | None  # its number within the block, or None for a zero
    is_inverted: bool = False

    def __invert__(self) -> "Bit":
        return Bit(self.source, not self.is_inverted)


class Item(NamedTuple):
    bits: Sequence[Bit]  # from the lowest up
    flag_mask: int = 0  # a block is flagged if its item has all of these bits, as a NaN does


class Plan(NamedTuple):
    """The operator's last three arguments."""

    block_bytes: int
    # Four numbers for each: its bytes, how many moves make it, the bits to invert, its flag mask.
    items: list[int]
    # Three numbers for each: a word, how far to rotate it to the left, and the bits to keep then.
    moves: list[int]

    @classmethod
    def of(cls, block_bytes: int, items: Iterable[Item]) -> "Plan":
        plan = cls(block_bytes, [], [])
        for item in items:
            masks: dict[tuple[int, int], int] = {}
            inverted = 0
            for place, (source, is_inverted) in enumerate(item.bits):
                inverted |= is_inverted << place
                if source is not None:
                    move = source // 32, (place - source) % 32
                    masks[move] = masks.get(move, 0) | 1 << place
            plan.items.extend((len(item.bits) // 8, len(masks), inverted, item.flag_mask))
            for move, mask in masks.items():
                plan.moves.extend((*move, mask))
        return plan
