"""Lossless conversion between compact schemes. A function returns None if there is none."""

import functools
from collections.abc import Collection, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.bits import bit_cast
from opdeck._utils.tensors import has_values
from opdeck.ops.linear.packings import compact
from opdeck.ops.linear.packings.layout import Codes, Layout
from opdeck.ops.linear.packings.schemes import SCHEMES, UNIT_COLUMNS, Levels, Scales, Scheme

from .matrix import PackedMatrix
from .registry import PACKINGS

_SIGNED_BITS = {Levels.IQ4: 8, Levels.FP4: 5}  # the bits that a table's levels need as integers
HALF_STEP = 2.0**-24  # every fp16 number is a multiple of it
_LARGEST_MULTIPLE = 127


def regrouped(codes: Codes, layout: Layout, columns: range, size: int) -> Codes:
    """The given columns, without units, in groups of `size` that each lie within an old group."""
    groups = [column // layout.group_size for column in columns[::size]]
    offset = None if codes.offset is None else codes.offset[:, groups]
    return Codes(codes.values[:, columns.start : columns.stop], codes.scale[:, groups], offset)


def with_common_levels(matrices: Sequence[PackedMatrix]) -> tuple[list[Codes], Levels, int] | None:
    """Each matrix's codes, in the narrowest levels and bits that hold all of them."""
    if not all(matrix.packing in PACKINGS for matrix in matrices):
        return None
    pieces = [matrix.codes()[0] for matrix in matrices]
    kinds = list(map(_levels_of, matrices, pieces))
    widths = [matrix.layout.bits for matrix in matrices]
    levels = kinds[0]
    if len(set(kinds)) > 1:
        widths = list(map(_SIGNED_BITS.get, kinds, widths))
        levels = next(
            (k for k in (Levels.OFFSETS, Levels.ZERO_POINTS) if k in kinds), Levels.SIGNED
        )
    if levels in (Levels.OFFSETS, Levels.ZERO_POINTS):
        pieces = list(filter(None, map(_unsigned, pieces, widths)))
    if len(pieces) < len(matrices):
        return None
    return pieces, levels, next(bits for bits in compact.BITS if bits >= max(widths))


def _levels_of(matrix: PackedMatrix, codes: Codes) -> Levels:
    if matrix.packing in SCHEMES:
        return SCHEMES[matrix.packing].levels
    return Levels.SIGNED if codes.offset is None else Levels.OFFSETS


def _unsigned(codes: Codes, bits: int) -> Codes | None:
    """Signed codes as unsigned ones with an offset, or None if that would change a value.

    `code * scale` is rounded before the offset is added, so that product must be exact.
    """
    if codes.offset is not None:
        return codes
    scale, middle = codes.scale.float().contiguous(), 2 ** (bits - 1)
    if not has_values(scale) or (bit_cast(scale, torch.int32) & 2**bits - 1).any():
        return None
    values = (codes.values.short() + middle).to(torch.uint8)
    return Codes(values, scale, -middle * scale, codes.units)


def packed_alike(
    pieces: Sequence[tuple[Codes, Layout]], levels: Levels, kinds: Collection[Scales]
) -> list[PackedMatrix] | None:
    """Pack all pieces in one scheme, with the smallest exact scales among `kinds`, or else fp32."""
    for scales in (Scales.POWERS, Scales.MULTIPLES, Scales.FLOAT16, Scales.FLOAT32):
        scheme, matrices = Scheme(levels, scales), []
        if scales not in (*kinds, Scales.FLOAT32) or scheme.packing not in SCHEMES:
            continue
        for codes, layout in pieces:
            if (exact := exact_in(scheme, codes, layout)) is None:
                break
            matrices.append(PackedMatrix.in_scheme(exact, layout, scheme))
        else:
            return matrices
    return None


def exact_in(scheme: Scheme, codes: Codes, layout: Layout) -> Codes | None:
    """The codes with the units that `scheme` needs, or None if it cannot hold their scales.

    The codes must have that scheme's levels already.
    """
    if compact.obstacle(layout, scheme):
        return None
    if scheme.scales is Scales.FLOAT32:
        return codes._replace(units=None)
    if not has_values(codes.scale):
        return None
    stored = codes.grid.float()[..., : 1 + (scheme.levels is Levels.OFFSETS)]
    if scheme.scales is Scales.MULTIPLES:
        units = codes.units
        if units is None or not _are_multiples(stored, units, layout):
            units = find_units(stored, layout)
        return None if units is None else codes._replace(units=units)
    if scheme.scales is Scales.POWERS:
        is_exact = bool(((stored.frexp().mantissa == 0.5) & (stored >= 2.0**-128)).all())
    else:
        is_exact = torch.equal(stored.half().float(), stored)
    return codes._replace(units=None) if is_exact else None


def groups_per_unit(layout: Layout) -> int:
    """The number of groups whose scales are multiples of the same unit."""
    return UNIT_COLUMNS // layout.group_size if layout.groups > 1 else 1


def _in_spans(numbers: Tensor, layout: Layout) -> Tensor:
    """`[rows, groups, kinds]` as `[rows, spans, kinds, groups in a span]`."""
    count = groups_per_unit(layout)
    return F.pad(numbers, (0, 0, 0, -layout.groups % count)).unflatten(1, (-1, count)).mT


def _are_multiples(numbers: Tensor, units: Tensor, layout: Layout) -> bool:
    spans = _in_spans(numbers, layout)
    if units.shape != spans.shape[:-1]:
        return False
    unit = units.float()[..., None]
    multiples = (spans / unit).nan_to_num_().round_()
    return torch.equal(multiples.clamp_(-_LARGEST_MULTIPLE - 1, _LARGEST_MULTIPLE) * unit, spans)


def find_units(numbers: Tensor, layout: Layout) -> Tensor | None:
    """The finest fp16 units of which the `[rows, groups, 1 or 2]` numbers are int8 multiples.

    A quantizer gives a span's largest scale about the largest multiple, so this mostly recovers its
    own units. If any fp16 units fit the numbers, these do too.
    """
    steps = (_in_spans(numbers.cpu(), layout) / HALF_STEP).long()
    common = functools.reduce(torch.gcd, steps.unbind(-1)).abs()
    multiples = steps // common.clamp(min=1)[..., None]
    lowest, highest = multiples.aminmax(dim=-1)
    largest = torch.maximum(highest, -lowest)
    # int8 has -128 but not 128. A negative unit makes room for 128 in its place.
    room = (_LARGEST_MULTIPLE + (highest != -lowest)) // largest.clamp(min=1)
    if not room.all():
        return None
    # The common divisor may be several units. That leaves the multiples small, which is rare.
    units, is_coarse = common.float() * HALF_STEP, (room > 1) & (largest > 0)
    coarse, room, finest = common[is_coarse], room[is_coarse], units[is_coarse]
    for divisor in range(2, int(room.max()) + 1 if len(room) else 0):
        finer = (coarse // divisor).float() * HALF_STEP
        fits = (divisor <= room) & (coarse % divisor == 0) & (finer.half() == finer)
        finest = finer.where(fits, finest)
    units[is_coarse] = finest
    units = units.where(highest * common * HALF_STEP <= _LARGEST_MULTIPLE * units, -units)
    units = units.half().to(numbers.device)
    return units if _are_multiples(numbers, units, layout) else None
