"""A weight's codes in the small groups that GGUF's block types have."""

import functools
import math

import torch
from torch import Tensor

from opdeck.ops.linear.packings.compact import HALF_BLOCK
from opdeck.ops.linear.packings.layout import BLOCK, Codes, Layout
from opdeck.ops.linear.packings.schemes import UNIT_COLUMNS

_SMALLEST_FP16 = 2.0**-24  # every fp16 is a multiple of it


class Groups:
    """Rows of `levels * scale + offset`, in groups of 16 or 32 columns."""

    def __init__(
        self, levels: Tensor, scale: Tensor, offset: Tensor | None, units: Tensor | None = None
    ) -> None:
        self.levels = levels  # int8 or uint8 `[rows, groups, size]`
        self.scale, self.offset = scale, offset  # fp32 `[rows, groups]`
        self.units = units  # as in `Codes`
        self.size = levels.shape[-1]

    @classmethod
    def of(cls, codes: Codes, layout: Layout) -> "Groups | None":
        """The codes regrouped, or None unless their groups and width are multiples of 16."""
        width = layout.in_features
        sizes = (n for n in (BLOCK, HALF_BLOCK) if math.gcd(layout.group_size, width) % n == 0)
        if (size := next(sizes, None)) is None:
            return None
        repeats = layout.group_size // size

        def spread(numbers: Tensor) -> Tensor:
            return numbers.float().repeat_interleave(repeats, 1)[:, : width // size]

        offset = None if codes.offset is None else spread(codes.offset)
        return cls(codes.values.unflatten(1, (-1, size)), spread(codes.scale), offset, codes.units)

    @functools.cached_property
    def span(self) -> tuple[int, int]:
        least, most = self.levels.aminmax()
        return int(least), int(most)

    @functools.cached_property
    def signed(self) -> "Groups | None":
        """The same values with no offset, or None unless offsets are multiples of the scales."""
        if self.offset is None:
            return self
        steps = (self.offset / self.scale).nan_to_num(0, 0, 0).round().clamp(-256, 256)
        if not torch.equal(steps * self.scale, self.offset):
            return None
        levels = self.levels.short() + steps.short()[..., None]
        if not torch.equal(narrow := levels.to(torch.int8), levels):
            return None
        return Groups(narrow, self.scale, None, self.units)

    def in_groups_of(self, size: int) -> "Groups | None":
        """The same values in groups of `size`, or None if that would merge unequal scales."""
        if size == self.size:
            return self
        numbers = [each for each in (self.scale, self.offset) if each is not None]
        if size < self.size:
            numbers = [each.repeat_interleave(2, 1) for each in numbers]
        elif all(torch.equal(each[:, 0::2], each[:, 1::2]) for each in numbers):
            numbers = [each[:, 0::2] for each in numbers]
        else:
            return None
        levels = self.levels.reshape(len(self.levels), -1, size)
        return Groups(levels, numbers[0], numbers[1] if numbers[1:] else None, self.units)

    def within(self, least: int, most: int) -> bool:
        return least <= self.span[0] and self.span[1] <= most

    def rounded(self) -> "Groups":
        """The same codes, with their scales and offsets rounded to fp16."""
        offset = None if self.offset is None else self.offset.half().float()
        return Groups(self.levels, self.scale.half().float(), offset)

    def as_multiples(self, which: int, least: int, most: int) -> tuple[Tensor, Tensor] | None:
        """The scales (0) or offsets (1) as fp16 units `[rows, blocks, 1]` and int8 multiples."""
        numbers = (self.scale, self.offset)[which]
        if numbers is None or numbers.shape[1] * self.size % UNIT_COLUMNS:
            return None
        numbers = numbers.unflatten(1, (-1, UNIT_COLUMNS // self.size))
        if self.units is not None and which < self.units.shape[-1]:
            units = self.units[..., which, None].float()
        elif (found := _common_units(numbers)) is not None:
            units = found
        else:
            return None
        multiples = (numbers / units).nan_to_num(0, 0, 0).round()
        is_opposite = ((multiples < least) | (multiples > most)).any(-1, keepdim=True)
        units = units.where(~is_opposite, -units).half()
        multiples = multiples.where(~is_opposite, -multiples).clamp(least, most)
        if not torch.equal(multiples * units, numbers):
            return None
        return units, multiples.to(torch.int8)


def _common_units(numbers: Tensor) -> Tensor | None:
    """The largest fp16 that divides all the numbers of each block, or None if there is none.

    This recovers the units that a weight loses when it is concatenated or permuted.
    """
    steps = (numbers / _SMALLEST_FP16).long()
    if not torch.equal(steps * _SMALLEST_FP16, numbers):
        return None
    common = steps
    while common.shape[-1] > 1:
        common = torch.gcd(*common.chunk(2, -1))
    if (steps.abs() > 128 * common).any():
        return None
    units = common * _SMALLEST_FP16
    for factor in range(2, 129):  # which all the multiples of a run may share
        if not (is_too_precise := units.half() != units).any():
            break
        units = (common // factor * _SMALLEST_FP16).where(
            is_too_precise & (common % factor == 0), units
        )
    return units
