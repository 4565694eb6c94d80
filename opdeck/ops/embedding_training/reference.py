"""Both operators in plain torch. No shape depends on a value, so every table sees every index."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdeck._utils.bits import from_magnitude, magnitude_of
from opdeck.ops._common.transfers import integers_on
from opdeck.ops.adagrad import reference as adagrad
from opdeck.ops.adam import reference as adam
from opdeck.ops.quantizer.reference import noise

SUM, MEAN, NONE = range(3)
RULES = ("sgd", "adagrad", "rowwise_adagrad", "adam")
MAX_WIDTH = 4096
Tensors = Sequence[Tensor]


class Lookups(NamedTuple):
    """For each index: its table and row, and where in the flat result it goes, times how much."""

    tables: Tensor
    rows: Tensor
    places: Tensor
    factors: Tensor
    is_bad: Tensor  # one value for the call
    shape: tuple[int, int]


def moment_shapes(tables: Tensors, rule: int) -> list[torch.Size]:
    shapes = [table.shape[: 1 if RULES[rule] == "rowwise_adagrad" else 2] for table in tables]
    return shapes * (0, 1, 1, 2)[rule]


def lookups_of(tables: Tensors, features: Sequence[int], *request: Any) -> Lookups:
    indices, offsets, scales, pooling = request
    count, offsets, rows = indices.shape[0], offsets.long(), indices.long()
    batch, sizes = (offsets.shape[0] - 1) // len(features), [tables[t].shape for t in features]
    *columns, width = accumulate((size[1] for size in sizes), initial=0)
    heights = [size[0] for size in sizes]
    about = integers_on(rows.device, [*features, *heights, *columns]).view(3, len(features))
    positions, lengths = torch.arange(count, device=rows.device), offsets.diff()
    starts = torch.zeros(count + 1, dtype=torch.int64, device=rows.device)
    inner = offsets[1:-1].clamp(0, count)
    bags = starts.index_add_(0, inner, torch.ones_like(inner)).cumsum(0)[:count]
    numbers, limits, column = about.repeat_interleave(batch, 1)[:, bags]
    is_outside = (rows < 0) | (rows >= limits)
    is_bad = is_outside.any() | (lengths < 0).any() | (offsets[0] != 0) | (offsets[-1] != count)
    dtype = torch.promote_types(tables[0].dtype, torch.float32)
    factors = torch.ones_like(rows, dtype=dtype) if scales is None else scales.to(dtype)
    if pooling == MEAN:
        factors = factors / lengths[bags].clamp(min=1)
    examples = torch.arange(batch, device=rows.device).repeat(len(features))[bags]
    places, shape = examples * width + column, (batch, width)
    if pooling == NONE:
        places, shape = positions * sizes[0][1], (count, sizes[0][1])
    return Lookups(numbers, rows.masked_fill(is_outside, 0), places, factors, is_bad, shape)


def by_table(tables: Tensors, found: Lookups) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """A table's number, its mask, and every index's row and places. Others' are the first."""
    for number, table in enumerate(tables):
        is_own = found.tables == number
        columns = torch.arange(table.shape[1], device=table.device)
        places = (found.places[:, None] + columns) * is_own[:, None]
        yield number, is_own[:, None], found.rows * is_own, places


def pool_rows(tables: Tensors, *request: Any) -> tuple[Tensor, Tensor]:
    found = lookups_of(tables, *request)
    result = found.factors.new_zeros(found.shape[0] * found.shape[1])
    for number, is_own, rows, places in by_table(tables, found):
        values = (tables[number][rows] * found.factors[:, None]).masked_fill(~is_own, 0)
        result = result.index_add(0, places.flatten(), values.flatten())
    return result.view(found.shape).masked_fill(found.is_bad, 0), found.is_bad


def update_rows_(
    tables: Tensors, moments: Tensors, steps: Tensor, grad: Tensor, *rest: Any
) -> None:
    found, (rule, *settings) = lookups_of(tables, *rest[:5]), rest[5:]
    steps.add_((~found.is_bad).long())
    flat = grad.flatten().to(found.factors.dtype)
    if not found.rows.shape[0]:
        return
    for number, is_own, rows, places in by_table(tables, found):
        rows, order = rows.sort()
        parts = (flat[places] * found.factors[:, None]).masked_fill(~is_own, 0)[order]
        runs = (rows != rows.roll(1)).long().cumsum(0)
        runs = runs - runs[0]
        total, uses = (
            torch.zeros_like(each).index_add_(0, runs, each)[runs]
            for each in (parts, is_own[order].long())
        )
        stored = [tables[number], *moments[number :: len(tables)]]
        old = [tensor[rows] for tensor in stored]
        new = _advance(RULES[rule], old[0].to(total.dtype), total, old[1:], steps, *settings)
        if stored[0].itemsize == 2:  # a run's entries all write one row, so they must agree
            seed = torch.stack([steps, torch.full_like(steps, number)])
            new[0] = _rounded(new[0], noise(seed, total.shape)[runs], stored[0].dtype)
        for tensor, before, after in zip(stored, old, new, strict=True):
            is_met = ((uses > 0) & ~found.is_bad).view(-1, *[1] * (tensor.dim() - 1))
            tensor.index_put_((rows,), torch.where(is_met, after.to(tensor.dtype), before))


def _advance(rule: str, value: Tensor, grad: Tensor, moments: Tensors, *rest: Any) -> list[Tensor]:
    steps, lr, eps, decay, beta1, beta2 = rest
    step = steps.to(value.dtype)
    if rule == "adam":
        for_adam = adam.Settings(lr, beta1, beta2, eps, decay, True, False, True)
        return list(adam.RULE.advance(value, grad, moments, lr, step, for_adam))
    if rule == "adagrad":
        settings = adagrad.Settings(lr, 0, eps, decay, False)
        return list(adagrad.RULE.advance(value, grad, moments, lr, step, settings))
    grad = grad.add(value, alpha=decay) if decay else grad
    if rule == "sgd":
        return [value - lr * grad]
    total = moments[0] + grad.square().mean(1)
    return [value - lr / (total.sqrt()[:, None] + eps) * grad, total]


def _rounded(values: Tensor, chances: Tensor, dtype: torch.dtype) -> Tensor:
    about = torch.finfo(dtype)
    power = from_magnitude(magnitude_of(values) >> 23 << 23).clamp(min=about.smallest_normal)
    units = values.abs() / power / about.eps
    whole = units.floor() + (chances < units - units.floor())
    return torch.where(values.isfinite(), values.sign() * (whole * about.eps) * power, values)
