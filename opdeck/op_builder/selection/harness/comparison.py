"""Compares two tensors, and names the worst value. NaN matches NaN."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .failures import Mismatch

# A kernel that rounds to nearest misses at most half of the values that should round away from
# zero. With this many values, it misses this fraction by chance once in 10**10 runs.
_ENOUGH_VALUES, _TRUNCATED_FRACTION = 60, 0.9


def require_equal(name: str, actual: Tensor, expected: Tensor) -> None:
    if actual.dtype != expected.dtype or not torch.equal(actual, expected):
        require_close(name, actual, expected, [torch.zeros((), dtype=torch.float64)])


def require_close(
    name: str, actual: Tensor, expected: Tensor, tolerances: Iterable[Tensor]
) -> None:
    """`tolerances` yields ever wider ones. The comparison passes as soon as one is wide enough."""
    rounded = expected.to(actual.dtype) if actual.is_floating_point() else expected
    is_same = (actual == rounded) | (actual.isnan() & expected.isnan())
    if is_same.all():
        return
    wide = torch.complex128 if actual.is_complex() else torch.float64
    errors = (actual.to(wide) - expected.to(wide)).abs()
    errors = errors.nan_to_num(torch.inf, torch.inf)
    for tolerance in tolerances:
        is_right = is_same | ((errors <= tolerance) & (tolerance > 0))
        if is_right.all():
            return

    tolerance = tolerance.expand_as(errors)
    excess = torch.where(tolerance > 0, errors / tolerance, errors).masked_fill(is_right, -1)
    place = (excess == excess.max()).nonzero()[0].tolist()
    found, wanted, error, allowed = (
        tensor[tuple(place)].item() for tensor in (actual, expected, errors, tolerance)
    )
    raise Mismatch(
        f"{name} is {_number(found)} at {place}, not {_number(wanted)}: off by {error:.3g} where "
        f"the tolerance is {allowed:.3g} (the worst of {int((~is_right).sum())} wrong values in "
        f"{is_right.numel()})"
    )


def require_rounding(name: str, actual: Tensor, expected: Tensor) -> None:
    """Detect truncation, which stays within one ULP but is biased towards zero."""
    sizes, nearest = expected.double().abs(), expected.to(actual.dtype).double().abs()
    # Leave out values that are so close to a representable one that fp32 cannot tell them apart.
    rounds_up = (nearest > sizes * (1 + 2.0**-16)) & nearest.isfinite() & (actual != 0)
    # Equal values round alike, so they count as one.
    eligible = len(sizes[rounds_up].unique())
    missed = len(sizes[rounds_up & (actual.double().abs() < nearest)].unique())
    if eligible >= _ENOUGH_VALUES and missed > _TRUNCATED_FRACTION * eligible:
        raise Mismatch(
            f"{name} is truncated, not rounded to the nearest {actual.dtype}: {missed} of the "
            f"{eligible} values that should round away from zero do not"
        )


def _number(value: complex) -> str:
    return f"{value:.9g}" if isinstance(value, float) else str(value)
