"""Slices and concatenates packed matrices without rounding.

A compact matrix is widened if its scheme cannot hold the result. A function returns None if no
packing can, and the caller then falls back to floats.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opdeck.ops.linear.packings import compact
from opdeck.ops.linear.packings.layout import BLOCK, TILE, Codes, Layout
from opdeck.ops.linear.packings.schemes import SCHEMES, UNIT_COLUMNS, Scales, Scheme

from .conversion import packed_alike, regrouped, with_common_levels
from .matrix import PackedMatrix, Parts
from .registry import PACKINGS, WITH_COLUMNS


def take_rows(matrix: PackedMatrix, rows: range) -> PackedMatrix | None:
    if matrix.packing in WITH_COLUMNS:
        own = take_rows(matrix.without_columns(), rows)
        return own and own.with_columns(WITH_COLUMNS[matrix.packing][1], _copied(matrix.parts[-1]))
    if (packing := PACKINGS.get(matrix.packing)) is None:
        return None
    run = _rows_together(matrix)
    first, end = rows.start // run, -(-rows.stop // run)
    around = range(first * run, min(end * run, matrix.layout.out_features))
    parts = [part.narrow(len(matrix.stack), first, end - first) for part in matrix.parts]
    layout = matrix.layout._replace(out_features=len(rows))
    if around == rows:
        return PackedMatrix(list(map(_copied, parts)), matrix.packing, layout)

    def take(*parts: Tensor) -> Parts:
        codes = packing.unpack(*parts, layout._replace(out_features=len(around)))
        own = slice(rows.start - around.start, rows.stop - around.start)
        return packing.pack(Codes(*(p if p is None else p[own] for p in codes)), layout)  # type: ignore[arg-type]

    return PackedMatrix(matrix._replace(parts=parts).map(take), matrix.packing, layout)


def take_columns(matrix: PackedMatrix, columns: range) -> PackedMatrix | None:
    """Slice columns. A slice that starts inside a group gets smaller groups with the same scales.

    If it starts inside a span that shares a unit, and goes beyond that span, it gets fp32 scales.
    """
    if matrix.packing.endswith("divided"):
        divisor = _copied(matrix.parts[-1][..., columns.start : columns.stop])
        own = take_columns(matrix.without_columns(), columns)
        return own and own.with_columns("divisor", divisor)
    if (packing := PACKINGS.get(matrix.packing)) is None:
        return None
    scheme, group_size = SCHEMES.get(matrix.packing), matrix.layout.group_size
    size = len(columns)
    if columns[0] // group_size != columns[-1] // group_size:
        size = math.gcd(group_size, columns[0])
        if size % BLOCK and size != group_size:
            if scheme is None or size % compact.HALF_BLOCK:
                return None
            size = compact.HALF_BLOCK
    layout = matrix.layout._replace(in_features=len(columns), group_size=size)
    spans = slice(columns[0] // UNIT_COLUMNS, columns[-1] // UNIT_COLUMNS + 1)
    if scheme is not None and scheme.units:
        if columns[0] % UNIT_COLUMNS and spans.stop - spans.start > 1:
            scheme = scheme._replace(scales=Scales.FLOAT32)
        elif compact.obstacle(layout, scheme):  # one group, of a width that units do not take
            layout = layout._replace(group_size=BLOCK)
    name = matrix.packing if scheme is None else scheme.packing
    if scheme is not None and (name, layout.group_size) == (matrix.packing, group_size):
        start = _start_of(columns.start, matrix.layout, scheme)
        if start is not None and (columns.stop % BLOCK == 0 or columns.stop == matrix.shape[-1]):
            tiles = matrix.parts[0].narrow(-1, start, compact.shape_of(layout, scheme)[1])
            return PackedMatrix([_copied(tiles)], name, layout)

    def take(*parts: Tensor) -> Parts:
        codes = packing.unpack(*parts, matrix.layout)
        units = None if codes.units is None else codes.units[:, spans]
        own = regrouped(codes, matrix.layout, columns, layout.group_size)
        return PACKINGS[name].pack(own._replace(units=units), layout)

    return PackedMatrix(matrix.map(take), name, layout)


def join(matrices: Sequence[PackedMatrix], dim: int) -> PackedMatrix | None:
    """As `torch.cat`, with `dim` counted from the end."""
    if dim == -3:
        return try_stack([each.pick(index) for each in matrices for index in range(*each.stack)])
    if any(each.packing in WITH_COLUMNS for each in matrices):
        return _join_with_columns(matrices, dim)
    if dim == -2:
        return _join_rows(matrices)
    return None if any(each.stack for each in matrices) else _join_columns(matrices)


def try_stack(matrices: Sequence[PackedMatrix]) -> PackedMatrix | None:
    """Stack matrices of one shape, after converting them to a common scheme if that is needed."""
    if matrices[0].stack or len({matrix.shape for matrix in matrices}) > 1:
        return None
    alike = _made_alike(matrices)
    return None if alike is None else stack(alike)


def stack(matrices: Sequence[PackedMatrix]) -> PackedMatrix:
    """Stack matrices that have the same layout and packing."""
    parts = zip(*(matrix.parts for matrix in matrices), strict=True)
    return matrices[0]._replace(parts=[torch.stack(each) for each in parts])


def _join_with_columns(matrices: Sequence[PackedMatrix], dim: int) -> PackedMatrix | None:
    """Rows join if their order or divisors are equal. Columns join only if they have divisors."""
    part, *other_kinds = {WITH_COLUMNS.get(each.packing, ("", ""))[1] for each in matrices}
    if other_kinds:
        return None
    by_column = [each.parts[-1] for each in matrices]
    if dim == -2 and all(map(by_column[0].equal, by_column[1:])):
        numbers = by_column[0].clone()
    elif dim == -1 and part == "divisor":
        numbers = torch.cat(by_column, -1)
    else:
        return None
    joined = join([each.without_columns() for each in matrices], dim)
    return None if joined is None else joined.with_columns(part, numbers)


def _join_rows(given: Sequence[PackedMatrix]) -> PackedMatrix | None:
    if (matrices := _made_alike(given)) is None:
        return None
    first = matrices[0]
    layout = first.layout._replace(out_features=sum(m.layout.out_features for m in matrices))
    run = _rows_together(first)
    if first.packing in PACKINGS and not any(m.layout.out_features % run for m in matrices[:-1]):
        parts = zip(*(matrix.parts for matrix in matrices), strict=True)
        whole = [torch.cat(each, len(first.stack)) for each in parts]
        return PackedMatrix(whole, first.packing, layout)
    if first.stack:
        joined = [_join_rows([m.pick(index) for m in matrices]) for index in range(*first.stack)]
        return stack(list(filter(None, joined))) if all(joined) else None
    pieces, (order, *others) = zip(*(matrix.codes() for matrix in matrices), strict=True)
    if order is not None and not all(map(order.equal, others)):
        return None
    if first.packing in SCHEMES:
        return PackedMatrix.in_scheme(_concatenated(pieces, 0), layout, SCHEMES[first.packing])
    return PackedMatrix.from_codes(_concatenated(pieces, 0), layout, order)


def _join_columns(matrices: Sequence[PackedMatrix]) -> PackedMatrix | None:
    """Concatenate columns, in groups small enough that none spans two of the old groups."""
    *others, last = layouts = [matrix.layout for matrix in matrices]
    if len({layout.out_features for layout in layouts}) > 1:
        return None
    boundaries = [size for layout in others for size in (layout.group_size, layout.in_features)]
    if last.groups > 1:
        boundaries.append(last.group_size)
    width = sum(layout.in_features for layout in layouts)
    layout = last._replace(in_features=width, group_size=math.gcd(*boundaries))
    if any(matrix.packing in SCHEMES for matrix in matrices):
        return _join_compact_columns(matrices, layout)
    if layout.group_size % BLOCK or any(matrix.packing == "reordered" for matrix in matrices):
        return None
    pieces = [
        _in_groups(matrix.codes()[0], matrix.layout, layout.group_size) for matrix in matrices
    ]
    if len({(own.bits, p.offset is None) for own, p in zip(layouts, pieces, strict=True)}) > 1:
        return None
    return PackedMatrix.from_codes(_concatenated(pieces, 1), layout)


def _join_compact_columns(matrices: Sequence[PackedMatrix], layout: Layout) -> PackedMatrix | None:
    if (size := _compact_size(layout.group_size)) is None:
        return None
    name = matrices[0].packing
    if all((m.packing, *m.layout[2:]) == (name, layout.bits, size) for m in matrices):
        ends = (_start_of(m.layout.in_features, layout, SCHEMES[name]) for m in matrices[:-1])
        if None not in ends:
            return PackedMatrix([torch.cat([m.parts[0] for m in matrices], -1)], name, layout)
    if (common := with_common_levels(matrices)) is None:
        return None
    codes, levels, bits = common
    pieces = [_in_groups(own, m.layout, size) for own, m in zip(codes, matrices, strict=True)]
    whole = _concatenated(pieces, 1), layout._replace(bits=bits, group_size=size)
    joined = packed_alike([whole], levels, _kinds_of_scales(matrices))
    return None if joined is None else joined[0]


def _made_alike(matrices: Sequence[PackedMatrix]) -> Sequence[PackedMatrix] | None:
    """Convert matrices to a common scheme and group size. Only compact ones can be converted."""
    forms = {(m.packing, m.layout[2:], m.parts[-1].dtype, m.parts[-1].shape[-1]) for m in matrices}
    if len({(m.stack, m.layout.in_features) for m in matrices}) > 1:
        return None
    if len(forms) == 1:
        return matrices
    if not any(matrix.packing in SCHEMES for matrix in matrices):
        return None
    sizes = [m.layout.group_size for m in matrices if m.layout.groups > 1]
    size = _compact_size(math.gcd(*sizes)) if sizes else matrices[0].layout.in_features
    is_stack = bool(matrices[0].stack)
    count = matrices[0].stack[0] if is_stack else 1
    singles = [m.pick(index) if is_stack else m for m in matrices for index in range(count)]
    if size is None or (common := with_common_levels(singles)) is None:
        return None
    codes, levels, bits = common
    pieces = [
        (_in_groups(own, m.layout, size), m.layout._replace(bits=bits, group_size=size))
        for own, m in zip(codes, singles, strict=True)
    ]
    alike = packed_alike(pieces, levels, _kinds_of_scales(matrices))
    if alike is None or not is_stack:
        return alike
    return [stack(alike[first : first + count]) for first in range(0, len(alike), count)]


def _kinds_of_scales(matrices: Sequence[PackedMatrix]) -> set[Scales]:
    return {Scales.FLOAT16, *(SCHEMES[m.packing].scales for m in matrices if m.packing in SCHEMES)}


def _compact_size(size: int) -> int | None:
    """The largest group size that a compact scheme supports and that divides `size`."""
    if size % BLOCK == 0:
        return size
    return None if size % compact.HALF_BLOCK else compact.HALF_BLOCK


def _start_of(column: int, layout: Layout, scheme: Scheme) -> int | None:
    """The byte offset in a tile at which it can be split before `column`, or None if it cannot."""
    span = UNIT_COLUMNS if scheme.units else layout.blocks * BLOCK
    spans, rest = divmod(column, span)
    return None if rest else spans * compact.geometry_of(layout, scheme).span_bytes


def _rows_together(matrix: PackedMatrix) -> int:
    return 1 if matrix.packing == "rows" else TILE


def _copied(part: Tensor) -> Tensor:
    return part.clone(memory_format=torch.contiguous_format)


def _in_groups(codes: Codes, layout: Layout, size: int) -> Codes:
    return regrouped(codes, layout, range(layout.in_features), size)._replace(units=codes.units)


def _concatenated(pieces: Sequence[Codes], dim: int) -> Codes:
    """Concatenate codes. The units are kept only if all pieces have the same number of kinds."""
    values, scales, offsets, units = zip(*pieces, strict=True)
    offset = None if offsets[0] is None else torch.cat(offsets, dim)
    has_units = units[0] is not None and len({u if u is None else u.shape[-1] for u in units}) == 1
    joined = torch.cat(units, dim) if has_units else None
    return Codes(torch.cat(values, dim), torch.cat(scales, dim), offset, joined)
