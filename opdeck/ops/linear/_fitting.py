"""Chooses the codes and scales that stand for a float weight."""

import torch
from torch import Tensor

from opdeck.ops import quantizer

from ._layout import BLOCK, TILE, Codes, Layout
from ._packings import PACKINGS

# Weights are taken this many at a time: the work stays in cache, and needs no second float copy.
_CHUNK = 1 << 17
_TOP = 15
# How far int4's search moves each end of a group's range inwards, in steps.
_TRIMS = ((0.0, 0.0), (0.4, 0.0), (0.0, 0.4), (0.4, 0.4), (-0.3, 0.2), (0.2, -0.3), (0.8, 0.8))


def choose_layout(out_features: int, in_features: int, bits: int, group_size: int | None) -> Layout:
    if bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits!r}")
    if out_features < 1 or in_features < 1:
        raise ValueError(f"a weight of shape {[out_features, in_features]} has nothing to quantize")
    if group_size is None:
        group_size = in_features if bits == 8 else BLOCK
    if not isinstance(group_size, int) or group_size < 1:
        raise ValueError(f"group_size must be a positive integer or None, not {group_size!r}")
    return Layout(out_features, in_features, bits, min(group_size, in_features))


def quantize_matrix(weight: Tensor, layout: Layout, packing: str) -> tuple[Tensor, ...]:
    """The parts of a float matrix in that packing."""
    if weight.is_meta:
        return (weight.new_empty(layout.shape, dtype=torch.uint8),)
    budget = _CHUNK if weight.is_cpu else 256 * _CHUNK
    fit, pieces = _fit_int8 if layout.bits == 8 else _fit_int4, []
    for rows in weight.detach().split(max(1, budget // (TILE * layout.in_features)) * TILE):
        rows = rows.float().contiguous()
        if not torch.stack(rows.aminmax()).isfinite().all():
            raise ValueError("the weight holds a NaN or an infinity")
        pieces.append(PACKINGS[packing].pack(fit(rows, layout.group_size), layout))
    return tuple(map(torch.cat, zip(*pieces, strict=True)))


def _fit_int8(rows: Tensor, group_size: int) -> Codes:
    codes, scale, _ = quantizer.operators.quantize(rows, None, 8, group_size, True)
    return Codes(codes.to(torch.int8), scale, None)


def _fit_int4(rows: Tensor, group_size: int) -> Codes:
    width = rows.shape[1]
    whole = width - width % group_size
    parts = [rows[:, :whole].unflatten(1, (-1, group_size))]
    if whole < width:
        parts.append(rows[:, None, whole:])
    # Codes are rounded against the scale and offset as they will be stored.
    scale, offset = torch.cat([_search(part) for part in parts], 1).bfloat16().unbind(-1)
    codes = quantizer.reference.round_to_codes(rows, scale, offset, None, group_size, 0, _TOP)
    return Codes(codes.to(torch.uint8), scale, offset)


def _search(groups: Tensor) -> Tensor:
    """Each group's scale and offset, as [..., 2].

    Each trial rounds to a slightly different range, then fits the best line through those codes by
    weighted least squares. Large weights count for more, as they do in the model's output.
    """
    # With the group as the first dimension, sums run across vectors and not within them.
    values = groups.movedim(-1, 0).contiguous()
    least = values.amin(0)
    step = (values.amax(0) - least) / _TOP
    in_steps = (values - least) / step.where(step > 0, 1.0)
    importance = values.abs()
    importance += importance.mean(0) + torch.finfo(torch.float32).tiny
    importance /= importance.sum(0)
    mean = (importance * in_steps).sum(0)
    weighted = importance * (in_steps - mean)

    best_gain, best_slope, best_shift = (torch.full_like(step, v) for v in (0.0, 1.0, 0.0))
    for trim in (*_TRIMS, None):
        if trim is None:  # a last round, from the best line so far
            codes = (in_steps - best_shift).div_(best_slope)
        else:
            codes = (in_steps - trim[0]).mul_(_TOP / (_TOP - sum(trim)))
        codes.round_().clamp_(0, _TOP)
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
