"""Bounds checks on a lookup's layout, offsets and indices, for every kernel but the C++ one."""

from collections.abc import Sequence
from functools import reduce
from operator import and_, or_
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck._utils.tensors import has_values, is_seen_false
from opdeck._utils.torch_internals import assert_async
from opdeck.op_builder.checks import refusal, require
from opdeck.op_builder.contract.target import target_for

from .layout import BITS, HEADER_BYTES, NO_REMAPPING, NONE, SLACK_BYTES, Feature

PRUNED, BAD = -1, -2


class Columns(NamedTuple):
    """The fields of `Feature`, each with a value for every feature."""

    table: Tensor
    start: Tensor
    rows: Tensor
    width: Tensor
    bits: Tensor
    column: Tensor
    remap_start: Tensor
    limit: Tensor


def columns_of(layout: Tensor) -> Columns:
    return Columns._make(layout.unbind(1))


def row_bytes(features: Columns) -> Tensor:
    return (features.width * features.bits + 7 >> 3) + HEADER_BYTES * (features.bits <= 8)


def invalid_features(
    weights: Tensor,
    layout: Tensor,
    remapping: Tensor | None,
    pooling: int,
    width: int,
    max_width: int,
) -> Tensor:
    """A mask of the features whose layout would reach outside the tensors."""
    f = columns_of(layout.clamp(-(2**56), 2**56))
    remap_room = (0 if remapping is None else len(remapping)) - f.limit
    is_placed = f.width == width if pooling == NONE else f.column == f.width.cumsum(0) - f.width
    conditions = (
        reduce(or_, (f.bits == bits for bits in BITS)),
        (f.width > 0) & (f.width <= max_width) & is_placed,
        (f.start >= 0) & (f.rows >= 0) & (f.limit >= 0) & (f.start % 4 == 0),
        f.rows.float() * row_bytes(f) < 2.0**62,  # so that the next product cannot overflow
        f.rows * row_bytes(f) <= len(weights) - SLACK_BYTES - f.start,
        torch.where(
            f.remap_start == NO_REMAPPING,
            f.limit == f.rows,
            (f.remap_start >= 0) & (f.remap_start <= remap_room),
        ),
    )
    return ~reduce(and_, conditions)


def check_layout(is_invalid: Tensor, layout: Tensor, pooling: int, width: int) -> None:
    for number, invalid in enumerate(is_invalid.tolist()):
        require(not invalid, f"the layout of feature {number} does not fit the tensors")
    total = sum(Feature(*row).width for row in layout.tolist())
    require(pooling == NONE or total == width, "the layout's widths do not add up to width")


def raise_for(
    counts: Tensor,
    request: tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor],
    sizes: tuple[int, int, int],
) -> None:
    """Raises if a lookup without a status has counted a bad index or bag.

    Naming it waits for the device. A captured graph cannot wait, so there the device asserts.
    """
    weights, layout, remapping, indices, offsets = request
    if not has_values(counts) or target_for(counts.device.type).is_capturing():
        assert_async(~counts.any(), "opdeck: an embedding index or offset is out of range")
        return
    is_bad = is_seen_false(~counts.any()) if counts.is_cpu else any(counts.tolist())
    if is_bad:
        check_layout(invalid_features(weights, layout, remapping, *sizes), layout, *sizes[:2])
        remapping = remapping if remapping is None else remapping.cpu()
        raise_first_fault(layout.cpu(), remapping, indices.cpu(), offsets.cpu())


def bad_bags(offsets: Tensor, count: int) -> Tensor:
    """Which bags are bad, for `count` indices. It does not wait for the device."""
    starts, ends = offsets[:-1].long(), offsets[1:].long()
    bad = (starts < 0) | (ends < starts) | (ends > count)
    bad[:1] |= starts[:1] != 0
    bad[-1:] |= ends[-1:] != count
    return bad


def find_rows(feature: Feature, remapping: Tensor | None, indices: Tensor) -> Tensor:
    """Each index's row, PRUNED or BAD."""
    indices = indices.long()
    inside = (indices >= 0) & (indices < feature.limit)
    if remapping is not None and feature.remap_start != NO_REMAPPING and feature.limit:
        indices = remapping[feature.remap_start + indices * inside].long()
        inside = inside & (indices >= PRUNED) & (indices < feature.rows)
    return indices.masked_fill(~inside, BAD)


def raise_first_fault(
    layout: Tensor, remapping: Tensor | None, indices: Tensor, offsets: Tensor
) -> None:
    """Raises for the first bad bag, or else for the first bad index, if there is one."""
    features = [Feature(*row) for row in layout.tolist()]
    batch = (len(offsets) - 1) // len(features)
    if fault := describe_bad_bag([f.table for f in features], offsets, len(indices)):
        raise refusal(fault)
    for number, feature in enumerate(features):
        span = range(int(offsets[number * batch]), int(offsets[(number + 1) * batch]))
        if fault := describe_bad_index(number, feature, remapping, indices, span):
            raise refusal(fault)


def describe_bad_bag(feature_table_map: Sequence[int], offsets: Tensor, count: int) -> str | None:
    found = bad_bags(offsets, count).nonzero()
    if not len(found):
        return None
    bag = int(found[0])
    number = bag // ((len(offsets) - 1) // len(feature_table_map))
    return (
        f"opdeck: offsets {int(offsets[bag])}, {int(offsets[bag + 1])} at position {bag} are "
        f"invalid for table {feature_table_map[number]} (feature {number}): offsets must run from "
        f"0 to {count}, the number of indices, and never decrease"
    )


def describe_bad_index(
    number: int, feature: Feature, remapping: Tensor | None, indices: Tensor, span: range
) -> str | None:
    found = (find_rows(feature, remapping, indices[span.start : span.stop]) == BAD).nonzero()
    if not len(found):
        return None
    position = span[int(found[0])]
    index = int(indices[position])
    fault = "is remapped outside" if 0 <= index < feature.limit else "is out of range for"
    return (
        f"opdeck: index {index} at position {position} {fault} table {feature.table} "
        f"(feature {number}), which takes indices in [0, {feature.limit})"
    )


def positions_in(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The positions that some bags cover, bag after bag, and the bag of each."""
    bags = torch.repeat_interleave(lengths)
    shifts = starts - (lengths.cumsum(0) - lengths)
    return torch.arange(len(bags), device=bags.device) + shifts[bags], bags
