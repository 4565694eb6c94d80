"""Compact tiles: a packing for each scheme of schemes.py, with codes of 4, 5, 6 or 8 bits.

A weight is one uint8 tensor `[tiles, bytes]`. A tile is 16 output rows, and has their blocks of 32
columns in order. Each number below is there once for each of the 16 rows.

- With `Scales.MULTIPLES`, every eighth block starts with the fp16 units.
- A group's first block then has its scale, and any offset or zero point. Groups of 16 are two to a
  block, which has both scales first.
- Then come `bits` lines of codes, each `[16 rows, 4 columns]` bytes, for the block's eight quads of
  columns. With 8 bits a line is a quad, as int8 (`code - 128`). With fewer, four lines have the low
  4 bits: those of quads 0 to 3 in the low half of a byte, and of quads 4 to 7 in the high half. The
  other lines have the quads' higher bits in order, from the lowest bit of a byte up.

As `Codes`, a scheme with no offset has its levels as int8, and its scales and offsets are fp32.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.bits import bit_cast, floats_in, times_power_of_two
from opdeck._utils.tensors import has_values
from opdeck.op_builder.checks import refusal

from .layout import BLOCK, TILE, Codes, Layout, place_of
from .schemes import TABLES, UNIT_COLUMNS, Levels, Scales, Scheme

BITS = (4, 5, 6, 8)
HALF_BLOCK = BLOCK // 2
UNIT_BLOCKS = UNIT_COLUMNS // BLOCK
FLOAT_TYPES = {Scales.FLOAT32: torch.float32, Scales.FLOAT16: torch.float16}


class Geometry(NamedTuple):
    """A tile, as spans that each have their units and then some headers, each before its blocks.

    The last span may be cut short.
    """

    spans: int
    unit_bytes: int
    headers_in_span: int
    groups_in_header: int
    header_bytes: int
    blocks_in_header: int
    block_bytes: int
    tile_bytes: int

    @property
    def span_bytes(self) -> int:
        group_bytes = self.header_bytes + self.blocks_in_header * self.block_bytes
        return self.unit_bytes + self.headers_in_span * group_bytes


def geometry_of(layout: Layout, scheme: Scheme) -> Geometry:
    blocks = -(-layout.in_features // BLOCK)
    groups_in_header = 2 if layout.group_size == HALF_BLOCK else 1
    headers = -(-blocks // layout.blocks)
    headers_in_span = UNIT_BLOCKS // layout.blocks if scheme.units else 1
    spans, unit_bytes = -(-headers // headers_in_span), TILE * 2 * scheme.units
    header_bytes = TILE * groups_in_header * (scheme.scale_bytes + scheme.offset_bytes)
    block_bytes = TILE * BLOCK * layout.bits // 8
    tile_bytes = spans * unit_bytes + headers * header_bytes + blocks * block_bytes
    return Geometry(
        *(spans, unit_bytes, headers_in_span, groups_in_header, header_bytes),
        *(layout.blocks, block_bytes, tile_bytes),
    )


def shape_of(layout: Layout, scheme: Scheme) -> tuple[int, int]:
    return -(-layout.out_features // TILE), geometry_of(layout, scheme).tile_bytes


def obstacle(layout: Layout, scheme: Scheme) -> str | None:
    """Why no matrix has this layout in this scheme."""
    size = layout.group_size
    if layout.bits not in BITS:
        return f"bits must be 4, 5, 6 or 8, not {layout.bits}"
    if scheme.levels in TABLES and layout.bits != 4:
        return f"bits must be 4 for a table of levels, not {layout.bits}"
    if size % BLOCK and size not in (HALF_BLOCK, layout.in_features):
        return f"group_size must be 16, a multiple of 32 or in_features, not {size}"
    if scheme.units and UNIT_BLOCKS % layout.blocks:
        return f"group_size must divide 256 for scales that are multiples, not {size}"
    return None


def to_compact(codes: Codes, layout: Layout, scheme: Scheme) -> Tensor:
    """The codes must be exact in that scheme: nothing is searched here, and nothing checked."""
    units = bytes_of(codes.units.flatten(1)) if codes.units is not None and scheme.units else None
    fields = fields_of(codes.values, layout.bits, scheme)
    return join_sections(fields, _stored_numbers(codes, layout, scheme), units, layout, scheme)


def join_sections(
    fields: Tensor, numbers: Sequence[Tensor], units: Tensor | None, layout: Layout, scheme: Scheme
) -> Tensor:
    """Undoes `sections_of`."""
    geometry = geometry_of(layout, scheme)
    headers = geometry.spans * geometry.headers_in_span

    def in_tiles(rows: Tensor, *shape: int) -> Tensor:
        """`[rows, items, bytes]` as `[tiles, shape[0], bytes]`, with an item's rows together."""
        padding = (0, 0, 0, shape[0] * shape[1] - rows.shape[1], 0, -len(rows) % TILE)
        tiles = F.pad(rows, padding).view(-1, TILE, *shape, rows.shape[-1])
        return tiles.permute(0, 2, 3, 1, 4).flatten(2)

    parts = [in_tiles(each, headers, geometry.groups_in_header) for each in numbers]
    lines = _to_lines(fields, layout.bits)
    parts.append(in_tiles(lines, headers, geometry.blocks_in_header * layout.bits))
    spans = torch.cat(parts, -1).view(len(parts[0]), geometry.spans, -1)
    if units is not None:
        spans = torch.cat([in_tiles(units, geometry.spans, scheme.units), spans], -1)
    return spans.flatten(1)[:, : geometry.tile_bytes].contiguous()


def from_compact(
    weight: Tensor, layout: Layout, rows: Tensor | None = None, *, scheme: Scheme
) -> Codes:
    """All rows, or those with these numbers."""
    fields, stored, halves = sections_of(weight, layout, rows, scheme)
    units = None
    if halves is not None:
        units = _floats_in(halves, torch.float16).unflatten(1, (-1, scheme.units))

    def numbers(which: int) -> Tensor:
        floats = _to_floats(stored[which], scheme.scales)
        return floats if units is None else floats * for_groups(units[..., which], layout)

    scale, offset = numbers(0), None
    if scheme.levels is Levels.OFFSETS:
        offset = numbers(1)
    elif scheme.levels is Levels.ZERO_POINTS:
        offset = -stored[1][..., 0].float() * scale
    values = values_of(fields, layout.bits, scheme)
    return Codes(values, scale, offset, None if units is None else units.half())


def sections_of(
    weight: Tensor, layout: Layout, rows: Tensor | None, scheme: Scheme
) -> tuple[Tensor, list[Tensor], Tensor | None]:
    """The rows' unsigned codes, their numbers as `_stored_numbers` gives them, and any units.

    Those are `[rows, units, 2]` bytes.
    """
    geometry = geometry_of(layout, scheme)
    rows = torch.arange(layout.out_features, device=weight.device) if rows is None else rows
    tile, line = place_of(rows)

    def own(parts: list[Tensor], first: int, end: int | None, size: int) -> Tensor:
        """The rows' items of `size` bytes each, from parts of `[tiles, spans, headers, bytes]`."""
        items = (part[..., first:end].unflatten(-1, (-1, TILE, size)) for part in parts)
        found = [each[tile, :, :, :, line].flatten(1, 3) for each in items]
        return found[0] if len(found) == 1 else torch.cat(found, 1)

    spans, header_end = list(_runs(weight, geometry.span_bytes)), geometry.header_bytes
    group_bytes = header_end + geometry.blocks_in_header * geometry.block_bytes
    groups = [run for span in spans for run in _runs(span[..., geometry.unit_bytes :], group_bytes)]
    scales_end = TILE * geometry.groups_in_header * scheme.scale_bytes
    numbers = [own(groups, 0, scales_end, scheme.scale_bytes)]
    if scheme.has_offset:
        numbers.append(own(groups, scales_end, header_end, scheme.offset_bytes))
    units = None
    if scheme.units:
        units = own([span[:, :, None] for span in spans], 0, geometry.unit_bytes, 2)
    fields = _from_lines(own(groups, header_end, None, 4), layout.bits)
    return fields[:, : layout.in_features], [each[:, : layout.groups] for each in numbers], units


def _runs(data: Tensor, size: int) -> Iterator[Tensor]:
    """Views of the last dimension: as `[runs, size]`, and then any rest as one shorter run."""
    if end := data.shape[-1] // size * size:
        yield data[..., :end].unflatten(-1, (-1, size))
    if end < data.shape[-1]:
        yield data[..., None, end:]


def _stored_numbers(codes: Codes, layout: Layout, scheme: Scheme) -> list[Tensor]:
    """The scales, and any offsets or zero points, each as `[rows, groups, bytes]`."""

    def stored(floats: Tensor, which: int) -> Tensor:
        if scheme.scales is Scales.POWERS:
            return (floats.frexp().exponent + 127).to(torch.uint8)[..., None]
        if scheme.scales is not Scales.MULTIPLES:
            return bytes_of(floats.to(FLOAT_TYPES[scheme.scales]))
        if codes.units is None:
            raise refusal("scales that are multiples need their units")
        multiples = floats / for_groups(codes.units[..., which].float(), layout)
        return bytes_of(multiples.nan_to_num().round().to(torch.int8))

    scale = codes.scale.float()
    if codes.offset is None:
        return [stored(scale, 0)]
    if scheme.levels is Levels.OFFSETS:
        return [stored(scale, 0), stored(codes.offset.float(), 1)]
    zero = (-codes.offset.float() / scale).nan_to_num().round()
    return [stored(scale, 0), zero.to(torch.uint8)[..., None]]


def _to_floats(stored: Tensor, scales: Scales) -> Tensor:
    if scales in FLOAT_TYPES:
        return _floats_in(stored, FLOAT_TYPES[scales])
    byte = stored[..., 0].int()
    return ((byte ^ 128) - 128).float() if scales is Scales.MULTIPLES else power_of_two(byte - 128)


def _floats_in(stored: Tensor, dtype: torch.dtype) -> Tensor:
    if not stored.is_cpu:
        return floats_in(stored, dtype)
    return stored.flatten().clone().view(dtype).view(stored.shape[:-1]).float()


def power_of_two(power: Tensor) -> Tensor:
    """For int32 powers from -128 to 127."""
    ones = torch.ones_like(power, dtype=torch.float32)
    return times_power_of_two(ones - 0.5 * (power == -128), power.clamp(min=-127))


def for_groups(units: Tensor, layout: Layout) -> Tensor:
    groups_in_span = UNIT_COLUMNS // layout.group_size
    return units.repeat_interleave(groups_in_span, -1)[..., : layout.groups]


class Lookups(NamedTuple):
    """A table of levels, as tensors."""

    levels: Tensor  # by code
    pairs: Tensor  # by a byte of two codes
    codes: Tensor  # by level, from -128 on


_lookups: dict[tuple[Levels, torch.device], Lookups] = {}


def lookups_for(levels: Levels, like: Tensor) -> Lookups:
    """On that tensor's device. They are kept, since a copy to a device makes the host wait."""
    key, table = (levels, like.device), TABLES[levels]
    if has_values(like) and key in _lookups:
        return _lookups[key]
    pairs = [(low, high) for high in table for low in table]
    codes = [table.index(level) if level in table else 0 for level in range(-128, 128)]
    with torch.inference_mode(False):
        made = Lookups(
            torch.tensor(table, dtype=torch.int8, device=like.device),
            torch.tensor(pairs, dtype=torch.int8, device=like.device),
            torch.tensor(codes, dtype=torch.uint8, device=like.device),
        )
    return _lookups.setdefault(key, made) if has_values(made.codes) and has_values(like) else made


def look_up(entries: Tensor, numbers: Tensor) -> Tensor:
    found = entries.index_select(0, numbers.flatten().int())
    return found.view(*numbers.shape, *entries.shape[1:])


def bytes_of(numbers: Tensor) -> Tensor:
    flat = bit_cast(numbers.flatten().clone(memory_format=torch.contiguous_format), torch.uint8)
    return flat.view(*numbers.shape, -1)


def fields_of(values: Tensor, bits: int, scheme: Scheme) -> Tensor:
    """The unsigned codes."""
    if scheme.levels in TABLES:
        return look_up(lookups_for(scheme.levels, values).codes, values.int() + 128)
    fields = values.to(torch.uint8)
    return fields if scheme.has_offset else fields + 2 ** (bits - 1)


def values_of(fields: Tensor, bits: int, scheme: Scheme) -> Tensor:
    if scheme.levels in TABLES:
        return look_up(lookups_for(scheme.levels, fields).levels, fields)
    return fields if scheme.has_offset else (fields.short() - 2 ** (bits - 1)).to(torch.int8)


def _to_lines(fields: Tensor, bits: int) -> Tensor:
    """`[rows, columns]` as `[rows, blocks * bits, 4]`."""
    quads = F.pad(fields, (0, -fields.shape[1] % BLOCK)).view(len(fields), -1, 8, 4)
    if bits == 8:
        return (quads ^ 128).flatten(1, 2)
    lines = [quads[:, :, :4] & 15 | quads[:, :, 4:] << 4]
    if high_bits := bits - 4:
        high = (quads >> 4).unflatten(2, (high_bits, -1)).unbind(3)
        lines.append(sum(each << at * high_bits for at, each in enumerate(high)))  # type: ignore[arg-type]
    return torch.cat(lines, 2).flatten(1, 2)


def _from_lines(lines: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return lines.flatten(1) ^ 128
    lines = lines.unflatten(1, (-1, bits))
    quads = torch.cat([lines[:, :, :4] & 15, lines[:, :, :4] >> 4], 2)
    if high_bits := bits - 4:
        high = [lines[:, :, 4:] >> shift & 2**high_bits - 1 for shift in range(0, 8, high_bits)]
        quads = quads | torch.stack(high, 3).flatten(2, 3) << 4
    return quads.flatten(1)
