"""Both operators in plain torch.

No shape depends on a tensor's values, so that they can be traced. Each table therefore processes
every index, and masks those of the other tables.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck._utils.bits import from_magnitude, magnitude_of
from opdeck.ops._common.transfers import integers_on
from opdeck.ops.adagrad import reference as adagrad
from opdeck.ops.adam import reference as adam
from opdeck.ops.embedding.layout import MEAN, NONE
from opdeck.ops.quantizer.reference import noise

_MOMENT_COUNTS = {"sgd": 0, "adagrad": 1, "rowwise_adagrad": 1, "adam": 2}
RULES = tuple(_MOMENT_COUNTS)  # in the order of the operator's numbers
MAX_WIDTH = 4096
Tensors = Sequence[Tensor]


class Settings(NamedTuple):
    """The last arguments of `update_rows_`."""

    lr: float
    eps: float
    decay: float
    beta1: float
    beta2: float

    def for_adam(self) -> adam.Settings:
        return adam.Settings(
            self.lr, self.beta1, self.beta2, self.eps, self.decay, True, False, True
        )

    def for_adagrad(self) -> adagrad.Settings:
        return adagrad.Settings(self.lr, 0, self.eps, self.decay, False)


class Lookups(NamedTuple):
    """A request, with one entry for each index in the first four tensors."""

    tables: Tensor  # the table's number
    rows: Tensor
    places: Tensor  # where the row is added to the flattened result
    factors: Tensor  # the per-sample weight, over the bag's length for a mean
    is_bad: Tensor  # one value for the call
    shape: tuple[int, int]  # of the result


def moment_shapes(tables: Tensors, rule: int) -> list[torch.Size]:
    shapes = [table.shape[: 1 if RULES[rule] == "rowwise_adagrad" else 2] for table in tables]
    return shapes * _MOMENT_COUNTS[RULES[rule]]


def lookups_of(
    tables: Tensors,
    features: Sequence[int],
    indices: Tensor,
    offsets: Tensor,
    scales: Tensor | None,
    pooling: int,
) -> Lookups:
    count, device = indices.shape[0], indices.device
    rows, offsets = indices.long(), offsets.long()
    batch, lengths = (offsets.shape[0] - 1) // len(features), offsets.diff()
    heights = [tables[number].shape[0] for number in features]
    widths = [tables[number].shape[1] for number in features]
    *columns, width = accumulate(widths, initial=0)

    # An index's bag is the number of bags that have ended before it.
    ends = offsets[1:-1].clamp(0, count)
    ends_at = torch.zeros(count + 1, dtype=torch.int64, device=device)
    bags = ends_at.index_add_(0, ends, torch.ones_like(ends)).cumsum(0)[:count]
    by_feature = integers_on(device, [*features, *heights, *columns]).view(3, len(features))
    numbers, limits, column = by_feature.repeat_interleave(batch, 1)[:, bags]

    is_outside = (rows < 0) | (rows >= limits)
    is_bad = is_outside.any() | (lengths < 0).any() | (offsets[0] != 0) | (offsets[-1] != count)

    dtype = torch.promote_types(tables[0].dtype, torch.float32)
    factors = torch.ones_like(rows, dtype=dtype) if scales is None else scales.to(dtype)
    if pooling == MEAN:
        factors = factors / lengths[bags].clamp(min=1)
    if pooling == NONE:
        places, shape = torch.arange(count, device=device) * widths[0], (count, widths[0])
    else:
        examples = torch.arange(batch, device=device).repeat(len(features))[bags]
        places, shape = examples * width + column, (batch, width)
    return Lookups(numbers, rows.masked_fill(is_outside, 0), places, factors, is_bad, shape)


def by_table(tables: Tensors, found: Lookups) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """Yields a table's number, a mask of its indices, and each index's row and result positions.

    The indices of other tables get row 0 and position 0.
    """
    for number, table in enumerate(tables):
        is_own = found.tables == number
        columns = torch.arange(table.shape[1], device=table.device)
        places = (found.places[:, None] + columns) * is_own[:, None]
        yield number, is_own[:, None], found.rows * is_own, places


def pool_rows(
    tables: Tensors,
    features: Sequence[int],
    indices: Tensor,
    offsets: Tensor,
    scales: Tensor | None,
    pooling: int,
) -> tuple[Tensor, Tensor]:
    found = lookups_of(tables, features, indices, offsets, scales, pooling)
    result = found.factors.new_zeros(found.shape[0] * found.shape[1])
    for number, is_own, rows, places in by_table(tables, found):
        values = (tables[number][rows] * found.factors[:, None]).masked_fill(~is_own, 0)
        result = result.index_add(0, places.flatten(), values.flatten())
    return result.view(found.shape).masked_fill(found.is_bad, 0), found.is_bad


def update_rows_(
    tables: Tensors,
    moments: Tensors,
    steps: Tensor,
    grad: Tensor,
    features: Sequence[int],
    indices: Tensor,
    offsets: Tensor,
    scales: Tensor | None,
    pooling: int,
    rule: int,
    *numbers: float,
) -> None:
    found = lookups_of(tables, features, indices, offsets, scales, pooling)
    settings = Settings(*numbers)
    steps.add_((~found.is_bad).long())
    flat = grad.flatten().to(found.factors.dtype)
    if not found.rows.shape[0]:
        return
    for number, is_own, rows, places in by_table(tables, found):
        # Sorted, the uses of one row form a run. Every entry gets the total of its run.
        rows, order = rows.sort()
        parts = (flat[places] * found.factors[:, None]).masked_fill(~is_own, 0)[order]
        runs = (rows != rows.roll(1)).long().cumsum(0)
        runs = runs - runs[0]
        total = _run_totals(parts, runs)
        uses = _run_totals(is_own[order].long(), runs)
        stored = [tables[number], *moments[number :: len(tables)]]
        old = [tensor[rows] for tensor in stored]
        new = _advance(RULES[rule], old[0].to(total.dtype), total, old[1:], steps, settings)
        if stored[0].itemsize == 2:  # a run's entries all write one row, so they must agree
            seed = torch.stack([steps, torch.full_like(steps, number)])
            new[0] = _rounded(new[0], noise(seed, total.shape)[runs], stored[0].dtype)
        for tensor, before, after in zip(stored, old, new, strict=True):
            is_updated = ((uses > 0) & ~found.is_bad).view(-1, *[1] * (tensor.dim() - 1))
            tensor.index_put_((rows,), torch.where(is_updated, after.to(tensor.dtype), before))


def _run_totals(values: Tensor, runs: Tensor) -> Tensor:
    return torch.zeros_like(values).index_add_(0, runs, values)[runs]


def _advance(
    rule: str, value: Tensor, grad: Tensor, moments: Tensors, steps: Tensor, settings: Settings
) -> list[Tensor]:
    """The rows and their moments after one step."""
    lr, eps, decay = settings.lr, settings.eps, settings.decay
    step = steps.to(value.dtype)
    if rule == "adam":
        return list(adam.RULE.advance(value, grad, moments, lr, step, settings.for_adam()))
    if rule == "adagrad":
        return list(adagrad.RULE.advance(value, grad, moments, lr, step, settings.for_adagrad()))
    grad = grad.add(value, alpha=decay) if decay else grad
    if rule == "sgd":
        return [value - lr * grad]
    total = moments[0] + grad.square().mean(1)
    return [value - lr / (total.sqrt()[:, None] + eps) * grad, total]


def _rounded(values: Tensor, chances: Tensor, dtype: torch.dtype) -> Tensor:
    """Stochastic rounding to `dtype`. `chances` are uniform in [0, 1)."""
    limits = torch.finfo(dtype)
    power = from_magnitude(magnitude_of(values) >> 23 << 23).clamp(min=limits.smallest_normal)
    units = values.abs() / power / limits.eps
    whole = units.floor() + (chances < units - units.floor())
    return torch.where(values.isfinite(), values.sign() * (whole * limits.eps) * power, values)
