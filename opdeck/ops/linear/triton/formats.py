"""A weight in tiles as the programs take it. Plain tiles are treated as a compact scheme."""

import struct
from typing import NamedTuple

from torch import Tensor

from opdeck.op_builder.checks import require
from opdeck.ops.linear.packings.compact import geometry_of
from opdeck.ops.linear.packings.layout import BLOCK, Layout
from opdeck.ops.linear.packings.schemes import NUMBERED, TABLES, Levels, Scales, Scheme

from .inputs import aligned


class Format(NamedTuple):
    """What a program is compiled for. Words have 4 bytes."""

    bits: int
    middle: int  # half the codes' range
    per_group: int  # blocks, or 0 if a header serves the whole row
    in_header: int  # groups
    scale_bytes: int
    is_paired: bool  # each row's scale and offset are bf16, side by side
    has_offsets: bool
    has_zero_points: bool
    unit_words: int
    span_words: int
    header_words: int
    block_words: int
    has_table: bool
    table_0: int  # its levels, four to a word
    table_1: int
    table_2: int
    table_3: int


class Tiled(NamedTuple):
    """A matrix, or a stack of them."""

    weight: Tensor
    rows: int
    grouping: Layout  # its groups are the runs of columns that start a block anew
    format: Format
    tile_bytes: int

    @property
    def blocks(self) -> int:
        return self.grouping.groups * self.grouping.blocks


def of_tiles(weight: Tensor, *sizes: int) -> Tiled:
    layout = Layout(*sizes)
    is_paired = layout.bits == 4 and not layout.is_wide(weight)
    levels = Levels.OFFSETS if layout.bits == 4 else Levels.SIGNED
    scheme = Scheme(levels, Scales.FLOAT16 if is_paired else Scales.FLOAT32)
    size = layout.blocks * BLOCK
    padded = layout._replace(in_features=layout.groups * size, group_size=size)
    return _tiled(weight, padded, scheme, layout, is_paired)


def of_compact(weight: Tensor, *format: int) -> Tiled:
    layout = Layout(*format[:4])
    grouping = layout._replace(group_size=layout.in_features)
    return _tiled(weight, layout, NUMBERED[format[4], format[5]], grouping, False)


def _tiled(
    weight: Tensor, layout: Layout, scheme: Scheme, grouping: Layout, is_paired: bool
) -> Tiled:
    geometry = geometry_of(layout, scheme)
    require(geometry.tile_bytes < 2**33, "16 rows of a weight must take under 8 GiB on a GPU")
    levels = TABLES.get(scheme.levels, (0,) * 16)
    format = Format(
        *(layout.bits, 2 ** (layout.bits - 1), layout.blocks if layout.groups > 1 else 0),
        *(geometry.groups_in_header, scheme.scale_bytes, is_paired),
        *(scheme.levels is Levels.OFFSETS, scheme.levels is Levels.ZERO_POINTS),
        *(geometry.unit_bytes // 4, geometry.span_bytes // 4 if scheme.units else 0),
        *(geometry.header_bytes // 4, geometry.block_bytes // 4),
        *(scheme.levels in TABLES, *struct.unpack("<4i", struct.pack("16b", *levels))),
    )
    weight = aligned(weight, grouping.in_features)
    return Tiled(weight, layout.out_features, grouping, format, geometry.tile_bytes)
