"""The levels that codes can stand for, and rounding to them."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck.ops.linear.packings.schemes import TABLES, Levels


class LevelSet(NamedTuple):
    least: int
    most: int
    table: tuple[int, ...] | None = None  # the levels, unless they are all integers in the range

    @classmethod
    def of(cls, levels: Levels, bits: int) -> "LevelSet":
        if (table := TABLES.get(levels)) is not None:
            return cls(min(table), max(table), table)
        if levels is not Levels.SIGNED:
            return cls(0, 2**bits - 1)
        most = 2 ** (bits - 1) - 1
        return cls(-most if bits == 8 else -most - 1, most)  # int8 tiles have no -128

    def nearest(self, steps: Tensor) -> Tensor:
        """Round each finite value to its nearest level, in place. `steps` must be contiguous."""
        if self.table is None:
            return steps.round_().clamp_(self.least, self.most)
        halves = steps.clamp_(self.least, self.most).sub_(self.least).mul_(2).int()
        lookup = steps.new_tensor(_levels_of_halves(self.table))
        torch.index_select(lookup, 0, halves.view(-1), out=steps.view(-1))
        return steps


@functools.cache
def _levels_of_halves(table: tuple[int, ...]) -> list[int]:
    """The nearest level changes only at a multiple of a half, so a lookup replaces a search."""
    levels = torch.tensor(table, device="cpu")
    middles = torch.arange(2 * min(table), 2 * max(table) + 1, device="cpu") / 2 + 0.25
    return levels[(middles[:, None] - levels).abs().argmin(1)].tolist()
