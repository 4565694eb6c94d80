"""Searches each group's scale, and its offset or zero point.

Each trial rounds to a slightly different range, and then fits the scale and offset to those codes
by weighted least squares. The values of a group lie along the first dimension, so that sums are
vectorized across groups.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from .levels import LevelSet

# How far a trial moves each end of a group's range inwards, in steps.
_TRIMS = ((0.0, 0.0), (0.4, 0.0), (0.0, 0.4), (0.4, 0.4), (-0.3, 0.2), (0.2, -0.3), (0.8, 0.8))
# How many steps a trial puts a group's largest value beyond the last level.
_OVERSHOOTS = {
    4: (0.0, -1.0, -0.65, -0.3, 0.35, 0.7),
    5: (0.0, -1.8, -1.35, -0.9, -0.45, 0.45, 0.9),
    6: (0.0, -3.0, -2.4, -1.8, -1.2, -0.6, 0.6),
    8: (0.0,),
}
_ZERO_POINT_OVERSHOOTS = (0.0, -0.35, 0.35, 0.7)
# Where a trial puts that value, as a fraction of a lookup table's lowest level. A negative fraction
# puts it at the table's positive end.
_TABLE_REACHES = (1.0, 0.92, 1.08, -0.86, -0.96)


def importance_of(values: Tensor, weights: Tensor) -> Tensor:
    """Each value's weight in the search, which grows with its magnitude. A group's sum is 1."""
    importance = values.abs()
    importance += importance.mean(0) + torch.finfo(torch.float32).tiny
    importance *= weights
    return importance.div_(importance.sum(0))


def with_offsets(values: Tensor, importance: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """The scales and offsets, for levels from 0 to `top`."""
    least = values.amin(0)
    step = (values.amax(0) - least) / top
    in_steps = (values - least) / step.where(step > 0, 1.0)
    mean = (importance * in_steps).sum(0)
    weighted = importance * (in_steps - mean)

    best_gain, best_slope, best_shift = (torch.full_like(step, v) for v in (0.0, 1.0, 0.0))
    for trim in (*_TRIMS, None):
        if trim is None:  # a last round, from the best line so far
            codes = (in_steps - best_shift).div_(best_slope)
        else:
            codes = (in_steps - trim[0]).mul_(top / (top - sum(trim)))
        codes.round_().clamp_(0, top)
        scratch = importance * codes
        code_mean = scratch.sum(0)
        variance = scratch.mul_(codes).sum(0) - code_mean.square()
        covariance = codes.mul_(weighted).sum(0)
        slope = covariance / variance
        gain = slope * covariance  # the error that the line removes; NaN for a constant group
        better = gain > best_gain
        best_gain = gain.where(better, best_gain)
        best_slope = slope.where(better, best_slope)
        best_shift = (mean - slope * code_mean).where(better, best_shift)
    return best_slope * step, least + best_shift * step


def with_zero_points(
    values: Tensor, importance: Tensor, top: int, *, is_thorough: bool
) -> tuple[Tensor, Tensor]:
    """The scales, and the levels that stand for zero. Each group's largest magnitude is 1 or 0."""
    below, above = values.amin(0).neg_().clamp_(min=0), values.amax(0).clamp_(min=0)
    first = (below * top / (below + above)).nan_to_num_().floor_().clamp_(max=top - 1)
    overshoots = _ZERO_POINT_OVERSHOOTS if is_thorough else (0.0,)

    def trials() -> Iterable[Tensor]:
        for zero in (first, first + 1):
            low, high = -zero, top - zero
            for over in overshoots:
                down, up = (zero + over).clamp_(min=0.25), (high + over).clamp_(min=0.25)
                reach = torch.minimum(down / below, up / above).clamp_(max=2 * top)
                yield (values * reach).round_().clamp_(low, high)

    scale, trial = _best_line(values, importance, trials())
    return scale, first + (trial >= len(overshoots))


def without_offsets(
    values: Tensor, importance: Tensor, levels: LevelSet, bits: int, *, is_thorough: bool
) -> Tensor:
    """The scales of signed codes. Each group's largest magnitude must be 1 or 0.

    There are more levels below zero than above, so a thorough search chooses the scale's sign to
    put the largest value on the negative side.
    """
    if not is_thorough:
        return _best_line(values, importance, [levels.nearest(values * levels.most)])[0]
    sign = (values.amax(0) + values.amin(0)).sign_().add_(0.5).sign_()
    turned = values * sign
    if levels.table is None:
        reaches = [levels.least - over for over in _OVERSHOOTS[bits]]
    else:
        reaches = [levels.least * share for share in _TABLE_REACHES]
    trials = (levels.nearest(turned * reach) for reach in reaches)
    return _best_line(turned, importance, trials)[0].mul_(sign)


def _best_line(
    values: Tensor, importance: Tensor, trials: Iterable[Tensor]
) -> tuple[Tensor, Tensor]:
    """The scale that fits some trial's levels best, and that trial's number."""
    weighted, scratch = importance * values, torch.empty_like(values)
    products, squares = [], []
    for levels in trials:
        products.append(torch.mul(levels, weighted, out=scratch).sum(0))
        squares.append(levels.mul_(levels).mul_(importance).sum(0))
    product = torch.stack(products, -1)
    scale = (product / torch.stack(squares, -1)).nan_to_num_()
    trial = product.mul_(scale).argmax(-1)  # by the error that the line removes
    return scale.gather(-1, trial[..., None])[..., 0], trial
