"""Chooses a compact scheme's scales, offsets and units, as they will be stored."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck.ops.linear.packings.layout import Codes, Layout
from opdeck.ops.linear.packings.schemes import Levels, Scales, Scheme
from opdeck.quantization.packings.conversion import HALF_STEP, groups_per_unit

from . import scale_search
from .levels import LevelSet

INT8_MULTIPLES = range(-128, 128)
_HALF_MAX = torch.finfo(torch.float16).max
# A typical scale must be at least this many times the smallest fp16 number, or rounding it would
# undo the search.
_LEAST_STEPS = 64


class _Grid(NamedTuple):
    scale: Tensor
    offset: Tensor | None

    def where(self, is_kept: Tensor, other: "_Grid") -> "_Grid":
        scale = self.scale.where(is_kept, other.scale)
        if self.offset is None or other.offset is None:
            return _Grid(scale, None)
        return _Grid(scale, self.offset.where(is_kept, other.offset))


def range_obstacle(peaks: Tensor, bits: int, scheme: Scheme) -> str | None:
    """Why fp16 scales cannot hold a weight whose rows have these largest magnitudes, or None.

    Trained models have dead rows, so a minority of tiny rows is accepted. Their error is that of
    fp16 itself.
    """
    if scheme.scales in (Scales.FLOAT32, Scales.POWERS):
        return None
    is_live = peaks > 0
    levels = LevelSet.of(scheme.levels, bits)
    least = _LEAST_STEPS * HALF_STEP * (levels.most - levels.least) / 2
    if 2 * (is_live & (peaks < least)).sum() > is_live.sum():
        return f"most of its rows have no value above {least:.0e}"
    # An offset is about as large as the values, and the search may go a little beyond them.
    if peaks.max() > (most := _HALF_MAX / 2):
        return f"it has a value above {most:.0f}"
    return None


def fit_compact(
    rows: Tensor, layout: Layout, scheme: Scheme, weights: Tensor, multiples: range
) -> Codes:
    """Quantize float rows in a compact scheme.

    `weights` is the importance of each column. `multiples` is the range of integers by which a
    scale may multiply its unit. If that range is unsigned, as in GGUF's K types, offsets are
    negative multiples.
    """
    levels = LevelSet.of(scheme.levels, layout.bits)
    values = _in_groups(rows, layout, rows[:, -1:])
    # Sums of squares would leave fp32's range for tiny and huge values.
    peak = torch.maximum(values.amax(0), values.amin(0).neg_())
    size = peak.where(peak > 0, 1.0)
    values = values.div_(size)
    weights = _in_groups(weights[None], layout, weights.new_zeros(1, 1))
    importance = scale_search.importance_of(values, weights).nan_to_num_()

    zero = offset = None
    is_thorough = scheme.scales is not Scales.POWERS
    if scheme.levels is Levels.OFFSETS:
        scale, offset = scale_search.with_offsets(values, importance, levels.most)
        if scheme.units and multiples.start == 0:
            scale = scale.where(offset <= 0, 1 / levels.most)
            offset = offset.clamp(max=0)
        offset = offset * peak
    elif scheme.levels is Levels.ZERO_POINTS:
        scale, zero = scale_search.with_zero_points(
            values, importance, levels.most, is_thorough=is_thorough
        )
    else:
        scale = scale_search.without_offsets(
            values, importance, levels, layout.bits, is_thorough=is_thorough
        )
    grids, units = _storable(_Grid(scale * peak, offset), layout, scheme, multiples)
    if zero is not None:
        grids = [_Grid(each.scale, -zero * each.scale) for each in grids]

    def in_steps(grid: _Grid) -> Tensor:
        shifted = values if grid.offset is None else values - grid.offset / size
        return shifted * (size / grid.scale).nan_to_num_(0, 0, 0)

    def error(grid: _Grid) -> Tensor:
        wrong = levels.nearest(in_steps(grid)).mul_(grid.scale / size).sub_(values)
        wrong = wrong if grid.offset is None else wrong.add_(grid.offset / size)
        return wrong.mul_(wrong).mul_(importance).sum(0)

    best, last = grids[0], grids[-1]
    if last is not best:
        best = best.where(error(best) <= error(last), last)
    chosen = levels.nearest(in_steps(best)).to(torch.uint8 if scheme.has_offset else torch.int8)
    return Codes(chosen.movedim(0, -1).flatten(1)[:, : layout.in_features], *best, units)


def _in_groups(rows: Tensor, layout: Layout, filler: Tensor) -> Tensor:
    """A copy as `[group_size, rows, groups]`. The column `filler` completes the last group."""
    if missing := layout.groups * layout.group_size - layout.in_features:
        rows = torch.cat([rows, filler.expand(-1, missing)], 1)
    groups = rows.unflatten(1, (layout.groups, -1)).movedim(-1, 0)
    return groups.clone(memory_format=torch.contiguous_format)


def _storable(
    ideal: _Grid, layout: Layout, scheme: Scheme, multiples: range
) -> tuple[list[_Grid], Tensor | None]:
    """Round a grid to what the scheme can store, and return the candidates with their units.

    Fine scales give the nearest grid. Coarse ones give the grids just below and just above.
    """
    scale, offset = ideal
    if scheme.scales is Scales.FLOAT32:
        return [ideal], None
    if scheme.scales is Scales.FLOAT16:
        scale = _as_half(scale)
        return [_Grid(scale, None if offset is None else offset.half().float())], None
    if scheme.scales is Scales.POWERS:
        power = scale.log2().floor_().clamp_(-126, 126).exp2_()
        return [_Grid(power, None), _Grid(2 * power, None)], None

    def units_of(numbers: Tensor) -> tuple[Tensor, Tensor]:
        """The unit of each span of columns, and the same repeated for each group."""
        count = groups_per_unit(layout)
        spans = F.pad(numbers.abs(), (0, -layout.groups % count)).unflatten(1, (-1, count))
        units = _as_half(spans.amax(-1) / multiples[-1])
        return units, units.repeat_interleave(count, 1)[:, : layout.groups]

    def times(counts: Tensor, unit: Tensor, least: int, most: int) -> Tensor:
        return counts.nan_to_num_().clamp_(least, most).mul_(unit)

    units, unit = units_of(scale)
    lower = (scale / unit).floor_()
    scales = [times(lower + more, unit, multiples[0], multiples[-1]) for more in (0, 1)]
    if offset is None:
        return [_Grid(each, None) for each in scales], units.half()[..., None]
    offset_units, unit = units_of(offset)
    least, most = (-multiples[-1], 0) if multiples.start == 0 else (multiples[0], multiples[-1])
    # Move the offset with the scale, so that the middle level keeps its value.
    offsets = (offset + (scale - each) * (2**layout.bits - 1) / 2 for each in scales)
    offsets = (times((each / unit).round_(), unit, least, most) for each in offsets)
    return list(map(_Grid, scales, offsets)), torch.stack([units, offset_units], -1).half()


def _as_half(numbers: Tensor) -> Tensor:
    """Round to fp16, and return fp32. Subnormals round up, since a smaller scale would clip."""
    coarse = (numbers.abs() / HALF_STEP).ceil_().mul_(HALF_STEP).mul_(numbers.sign())
    return coarse.half().float()
