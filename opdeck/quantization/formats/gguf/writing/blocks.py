"""Codes as GGUF's block types. A type takes only the codes whose values it holds exactly."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck.ops.linear.layout import BLOCK, Codes, Layout
from opdeck.ops.linear.schemes import TABLES, UNIT_COLUMNS, Levels

_HALF_BLOCK = BLOCK // 2
_LEAST_HALF = 2.0**-24  # every fp16 is a multiple of it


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
        """None if a group of the codes ends inside half a block."""
        width = layout.in_features
        sizes = (n for n in (BLOCK, _HALF_BLOCK) if layout.group_size % n == 0 == width % n)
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
        """The same values with no offset, if each offset is a whole number of steps."""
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
        """None if two groups that would join differ in their numbers."""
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
        """With scales and offsets that fp16 holds."""
        offset = None if self.offset is None else self.offset.half().float()
        return Groups(self.levels, self.scale.half().float(), offset)


# It gives the fields of each block, as `[rows, blocks, ...]`. Calling it is what takes the time.
Packer = Callable[[], list[Tensor]]


class BlockType(NamedTuple):
    group_size: int
    has_offset: bool
    try_packing: Callable[[Groups], Packer | None]

    def packer(self, groups: Groups) -> Packer | None:
        """None if this type cannot hold those values."""
        source = groups if self.has_offset else groups.signed
        if source is None or self.has_offset != (source.offset is not None):
            return None
        source = source.in_groups_of(self.group_size)
        return source and self.try_packing(source)


def as_bytes(packer: Packer) -> Tensor:
    """uint8 `[rows, bytes]`."""
    fields = [field.contiguous().view(torch.uint8).flatten(2) for field in packer()]
    return torch.cat(fields, -1).flatten(1)


def _bit_fields(values: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes take the low bits of `run` values, then those of the next `run`, and so on."""
    runs = (values & 2**bits - 1).to(torch.uint8).unflatten(-1, (-1, 8 // bits, run)).unbind(-2)
    shifted = (each << at * bits for at, each in enumerate(runs))
    return functools.reduce(torch.bitwise_or, shifted).flatten(-2)


def _halves(*numbers: Tensor | None) -> Tensor | None:
    """Side by side in fp16, if that is exact."""
    stacked = torch.stack([each for each in numbers if each is not None], -1)
    halves = stacked.half()
    return halves if torch.equal(halves.float(), stacked) and halves.isfinite().all() else None


def _multiples(groups: Groups, which: int, least: int, most: int) -> tuple[Tensor, Tensor] | None:
    """The scales or the offsets as fp16 units `[rows, blocks, 1]`, and int8 multiples of them."""
    numbers = (groups.scale, groups.offset)[which]
    if numbers is None or numbers.shape[1] * groups.size % UNIT_COLUMNS:
        return None
    numbers = numbers.unflatten(1, (-1, UNIT_COLUMNS // groups.size))
    if groups.units is not None and which < groups.units.shape[-1]:
        units = groups.units[..., which, None].float()
    elif (found := _common_units(numbers)) is not None:
        units = found
    else:
        return None
    multiples = (numbers / units).nan_to_num(0, 0, 0).round()
    is_opposite = ((multiples < least) | (multiples > most)).any(-1, keepdim=True)
    units = units.where(~is_opposite, -units).half()
    multiples = multiples.where(~is_opposite, -multiples).clamp(least, most)
    return (units, multiples.to(torch.int8)) if torch.equal(multiples * units, numbers) else None


def _common_units(numbers: Tensor) -> Tensor | None:
    """The largest fp16 that divides each run. Joining or reordering a weight loses its own."""
    steps = (numbers / _LEAST_HALF).long()
    if not torch.equal(steps * _LEAST_HALF, numbers):
        return None
    common = steps
    while common.shape[-1] > 1:
        common = torch.gcd(*common.chunk(2, -1))
    if (steps.abs() > 128 * common).any():
        return None
    units = common * _LEAST_HALF
    for factor in range(2, 129):  # which all the multiples of a run may share
        if not (is_too_precise := units.half() != units).any():
            break
        units = (common // factor * _LEAST_HALF).where(
            is_too_precise & (common % factor == 0), units
        )
    return units


def _positions(groups: Groups, levels: Levels) -> Tensor | None:
    """Each level's place in that table."""
    table = TABLES[levels]
    if not groups.within(min(table), max(table)):
        return None
    places = [table.index(level) if level in table else 255 for level in range(-128, 128)]
    lookup = torch.tensor(places, dtype=torch.uint8, device=groups.levels.device)
    for rows in (groups.levels[:1], groups.levels):  # most weights fail in their first row
        if (positions := lookup[rows.int() + 128]).max() == 255:
            return None
    return positions


def _in_runs(levels: Tensor) -> Tensor:
    return levels.reshape(len(levels), -1, UNIT_COLUMNS)


def _plain(bits: int, groups: Groups) -> Packer | None:
    """Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0."""
    middle = 2 ** (bits - 1) if groups.offset is None else 0
    numbers = _halves(groups.scale, groups.offset)
    if numbers is None or not groups.within(-middle, 2**bits - 1 - middle):
        return None

    def pack() -> list[Tensor]:
        if bits == 8:
            return [numbers, groups.levels]
        codes = groups.levels + middle
        fifth = [_bit_fields(codes >> 4, 1, 1)] if bits == 5 else []
        return [numbers, *fifth, _bit_fields(codes, 4, _HALF_BLOCK)]

    return pack


def _iq4_nl(groups: Groups) -> Packer | None:
    if (scale := _halves(groups.scale)) is None:
        return None
    if (codes := _positions(groups, Levels.IQ4)) is None:
        return None
    return lambda: [scale, _bit_fields(codes, 4, _HALF_BLOCK)]


def _mxfp4(groups: Groups) -> Packer | None:
    fraction, exponent = groups.scale.frexp()
    if not ((fraction == 0.5) & (exponent >= -127) & (exponent < 128)).all():
        return None
    if (codes := _positions(groups, Levels.FP4)) is None:
        return None
    return lambda: [(exponent + 127).to(torch.uint8)[..., None], _bit_fields(codes, 4, _HALF_BLOCK)]


def _iq4_xs(groups: Groups) -> Packer | None:
    if (codes := _positions(groups, Levels.IQ4)) is None:
        return None
    if (numbers := _multiples(groups, 0, -32, 31)) is None:
        return None
    unit, scales = numbers[0], numbers[1] + 32
    return lambda: [
        unit,
        _bit_fields(scales >> 4, 2, 1),
        _bit_fields(scales, 4, 1),
        _bit_fields(_in_runs(codes), 4, _HALF_BLOCK),
    ]


def _with_minima(groups: Groups, most: int) -> tuple[Tensor, Tensor, Tensor] | None:
    """A K type's two units, its scales and its minima, which it subtracts."""
    if (scales := _multiples(groups, 0, 0, most)) is None:
        return None
    if (offsets := _multiples(groups, 1, 0, most)) is None:
        return None
    units = torch.cat([scales[0], -offsets[0]], -1)
    return units, scales[1].to(torch.uint8), offsets[1].to(torch.uint8)


def _q2_k(groups: Groups) -> Packer | None:
    if not groups.within(0, 3) or (numbers := _with_minima(groups, 15)) is None:
        return None
    units, scales, minima = numbers
    return lambda: [scales | minima << 4, _bit_fields(_in_runs(groups.levels), 2, BLOCK), units]


def _q3_k(groups: Groups) -> Packer | None:
    if not groups.within(-4, 3) or (numbers := _multiples(groups, 0, -32, 31)) is None:
        return None
    unit, scales = numbers[0], numbers[1] + 32

    def pack() -> list[Tensor]:
        codes = _in_runs(groups.levels + 4)
        planes = [_bit_fields(codes >> 2, 1, BLOCK), _bit_fields(codes, 2, BLOCK)]
        return [*planes, _bit_fields(scales, 4, 8), _bit_fields(scales >> 4, 2, 4), unit]

    return pack


def _q4_k_or_q5_k(bits: int, groups: Groups) -> Packer | None:
    if not groups.within(0, 2**bits - 1) or (numbers := _with_minima(groups, 63)) is None:
        return None
    units, scales, minima = numbers

    def pack() -> list[Tensor]:
        # The first four groups' numbers have a byte each, whose top bits serve the other four.
        firsts = [each[..., :4] | each[..., 4:] >> 4 << 6 for each in (scales, minima)]
        others = scales[..., 4:] & 15 | minima[..., 4:] << 4
        codes = _in_runs(groups.levels)
        fifth = [_bit_fields(codes >> 4, 1, BLOCK)] if bits == 5 else []
        return [units, *firsts, others, *fifth, _bit_fields(codes, 4, BLOCK)]

    return pack


def _q6_k(groups: Groups) -> Packer | None:
    if not groups.within(-32, 31) or (numbers := _multiples(groups, 0, -128, 127)) is None:
        return None
    unit, scales = numbers

    def pack() -> list[Tensor]:
        codes = _in_runs(groups.levels + 32)
        planes = [_bit_fields(codes, 4, 2 * BLOCK), _bit_fields(codes >> 4, 2, BLOCK)]
        return [*planes, scales, unit]

    return pack


# From the smallest up.
BLOCK_TYPES = {
    "Q2_K": BlockType(_HALF_BLOCK, True, _q2_k),
    "Q3_K": BlockType(_HALF_BLOCK, False, _q3_k),
    "MXFP4": BlockType(BLOCK, False, _mxfp4),
    "IQ4_XS": BlockType(BLOCK, False, _iq4_xs),
    "Q4_K": BlockType(BLOCK, True, functools.partial(_q4_k_or_q5_k, 4)),
    "Q4_0": BlockType(BLOCK, False, functools.partial(_plain, 4)),
    "IQ4_NL": BlockType(BLOCK, False, _iq4_nl),
    "Q4_1": BlockType(BLOCK, True, functools.partial(_plain, 4)),
    "Q5_K": BlockType(BLOCK, True, functools.partial(_q4_k_or_q5_k, 5)),
    "Q5_0": BlockType(BLOCK, False, functools.partial(_plain, 5)),
    "Q5_1": BlockType(BLOCK, True, functools.partial(_plain, 5)),
    "Q6_K": BlockType(_HALF_BLOCK, False, _q6_k),
    "Q8_0": BlockType(BLOCK, False, functools.partial(_plain, 8)),
}
