"""Searches each int4 group's scale and offset, and gives them as [..., 2].

The group becomes the first dimension, so that sums run across vectors and not within them.
"""

import torch
from torch import Tensor

TOP = 15
# How far a trial moves each end of a group's range inwards, in steps.
_TRIMS = ((0.0, 0.0), (0.4, 0.0), (0.0, 0.4), (0.4, 0.4), (-0.3, 0.2), (0.2, -0.3), (0.8, 0.8))
# A trial's scale, over the one that just spans the group.
_STRETCHES = tuple(0.85 + 0.03 * trial for trial in range(9))


def with_offsets(groups: Tensor, weights: Tensor) -> Tensor:
    """Each trial rounds to a slightly different range, then fits the best line through those codes
    by weighted least squares."""
    values = groups.movedim(-1, 0).contiguous()
    least = values.amin(0)
    step = (values.amax(0) - least) / TOP
    in_steps = (values - least) / step.where(step > 0, 1.0)
    importance = _importance(values, weights)
    mean = (importance * in_steps).sum(0)
    weighted = importance * (in_steps - mean)

    best_gain, best_slope, best_shift = (torch.full_like(step, v) for v in (0.0, 1.0, 0.0))
    for trim in (*_TRIMS, None):
        if trim is None:  # a last round, from the best line so far
            codes = (in_steps - best_shift).div_(best_slope)
        else:
            codes = (in_steps - trim[0]).mul_(TOP / (TOP - sum(trim)))
        codes.round_().clamp_(0, TOP)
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
    return torch.stack([best_slope * step, least + best_shift * step], -1)


def with_zero_points(groups: Tensor, weights: Tensor) -> Tensor:
    """Each offset is a whole number of steps, as other projects' formats need."""
    values = groups.movedim(-1, 0).contiguous()
    least = values.amin(0).clamp_(max=0)
    step = (values.amax(0).clamp_(min=0) - least) / TOP
    is_zero, step = step == 0, step.clamp(min=2.0**-100)
    importance = _importance(values, weights)
    below = (-least / step).floor_().clamp_(max=TOP - 1)
    best_error, best_scale, best_zero = torch.full_like(step, torch.inf), step, below
    for zero in (below, below + 1):
        for stretch in _STRETCHES:
            scale = _with_exact_multiple(step * stretch, zero)
            in_steps = values / scale
            error = in_steps.round().clamp_(-zero, TOP - zero).sub_(in_steps).square_()
            error = error.mul_(importance).sum(0) * (scale / step).square_()
            better = error < best_error
            best_error = error.where(better, best_error)
            best_scale, best_zero = scale.where(better, best_scale), zero.where(better, best_zero)
    best_scale = best_scale.masked_fill(is_zero, 0)
    return torch.stack([best_scale, -best_zero * best_scale], -1)


def _with_exact_multiple(scale: Tensor, factor: Tensor) -> Tensor:
    """The nearest scale whose product with `factor` fits the 8 significant bits of a bf16."""
    whole = factor.int().clamp_(min=1)
    odd = (whole // (whole & -whole)).float()
    unit = (scale * odd).log2_().floor_().sub_(7).exp2_().bfloat16().float()
    return (scale / unit).round_().minimum((256 / odd).floor_()) * unit


def _importance(values: Tensor, weights: Tensor) -> Tensor:
    """Large weights count for more, as they do in the model's output."""
    importance = values.abs()
    importance += importance.mean(0) + torch.finfo(torch.float32).tiny
    importance *= weights.movedim(-1, 0)
    return importance.div_(importance.sum(0))
