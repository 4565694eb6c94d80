"""Slices and joins packed matrices without rounding. None means that the codes cannot stay."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opdeck.ops.linear.layout import BLOCK, Codes, Layout

from .matrix import PackedMatrix, Parts
from .registry import PACKINGS


def take_rows(matrix: PackedMatrix, rows: range) -> PackedMatrix | None:
    layout = matrix.layout._replace(out_features=len(rows))
    return _take(matrix, layout, slice(rows.start, rows.stop), slice(None), slice(None))


def take_columns(matrix: PackedMatrix, columns: range) -> PackedMatrix | None:
    """A slice that starts inside a group has smaller groups, which repeat that one's scale."""
    group_size = matrix.layout.group_size
    is_within_one = columns[0] // group_size == columns[-1] // group_size
    size = len(columns) if is_within_one else math.gcd(group_size, columns[0])
    if size % BLOCK and size != group_size and not is_within_one:
        return None
    layout = matrix.layout._replace(in_features=len(columns), group_size=min(size, len(columns)))
    groups = [column // group_size for column in columns[::size]]
    return _take(matrix, layout, slice(None), slice(columns.start, columns.stop), groups)


def _take(
    matrix: PackedMatrix, layout: Layout, rows: slice, columns: slice, groups: slice | list[int]
) -> PackedMatrix | None:
    if (packing := PACKINGS.get(matrix.packing)) is None:
        return None

    def take(*parts: Tensor) -> Parts:
        values, scale, offset, _ = packing.unpack(*parts, matrix.layout)
        offset = None if offset is None else offset[rows][:, groups]
        return packing.pack(Codes(values[rows, columns], scale[rows][:, groups], offset), layout)

    return PackedMatrix(matrix.map(take), matrix.packing, layout)


def join(matrices: Sequence[PackedMatrix], dim: int) -> PackedMatrix | None:
    """As `torch.cat`, with `dim` counted from the end."""
    if dim == -3:
        return try_stack([each.pick(index) for each in matrices for index in range(*each.stack)])
    if dim == -2:
        return _join_rows(matrices)
    return None if any(each.stack for each in matrices) else _join_columns(matrices)


def try_stack(matrices: Sequence[PackedMatrix]) -> PackedMatrix | None:
    first = matrices[0]
    if first.stack or not _are_alike(matrices) or any(m.layout != first.layout for m in matrices):
        return None
    return stack(matrices)


def stack(matrices: Sequence[PackedMatrix]) -> PackedMatrix:
    """Of matrices in one layout and packing."""
    parts = zip(*(matrix.parts for matrix in matrices), strict=True)
    return matrices[0]._replace(parts=[torch.stack(each) for each in parts])


def _join_rows(matrices: Sequence[PackedMatrix]) -> PackedMatrix | None:
    if not _are_alike(matrices):
        return None
    first = matrices[0]
    if first.stack:
        joined = [_join_rows([m.pick(index) for m in matrices]) for index in range(*first.stack)]
        return stack(list(filter(None, joined))) if all(joined) else None
    pieces, (order, *others) = zip(*(matrix.codes() for matrix in matrices), strict=True)
    if order is not None and not all(map(order.equal, others)):
        return None
    layout = first.layout._replace(out_features=sum(m.layout.out_features for m in matrices))
    return PackedMatrix.from_codes(_concatenated(pieces, 0), layout, order)


def _join_columns(matrices: Sequence[PackedMatrix]) -> PackedMatrix | None:
    """In groups so small that each has the scale of one piece."""
    *others, last = layouts = [matrix.layout for matrix in matrices]
    boundaries = [size for layout in others for size in (layout.group_size, layout.in_features)]
    if last.groups > 1:
        boundaries.append(last.group_size)
    size = math.gcd(*boundaries)
    if size % BLOCK or any(matrix.packing == "reordered" for matrix in matrices):
        return None
    pieces, kinds = [], set()
    for matrix, layout in zip(matrices, layouts, strict=True):
        (values, scale, offset, _), _ = matrix.codes()
        groups = [column // layout.group_size for column in range(0, layout.in_features, size)]
        pieces.append(
            Codes(values, scale[:, groups], None if offset is None else offset[:, groups])
        )
        kinds.add((layout.bits, layout.out_features, offset is None))
    if len(kinds) > 1:
        return None
    width = sum(layout.in_features for layout in layouts)
    layout = last._replace(in_features=width, group_size=size)
    return PackedMatrix.from_codes(_concatenated(pieces, 1), layout)


def _concatenated(pieces: Sequence[Codes], dim: int) -> Codes:
    values, scales, offsets, _ = zip(*pieces, strict=True)
    offset = None if offsets[0] is None else torch.cat(offsets, dim)
    return Codes(torch.cat(values, dim), torch.cat(scales, dim), offset)


def _are_alike(matrices: Sequence[PackedMatrix]) -> bool:
    """Whether they differ at most in their number of rows."""
    schemes = {
        (m.packing, m.layout[1:], m.stack, m.parts[-1].dtype, m.parts[-1].shape[-1])
        for m in matrices
    }
    return len(schemes) == 1
