"""Finds the faults that lie in a lookup's values, for every kernel but the C++ one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opdeck.op_builder.checks import refusal, require

from .layout import BITS, NO_REMAPPING, NONE, SLACK_BYTES, Feature

PRUNED, BAD = -1, -2


def checked_features(
    weights: Tensor,
    layout: Tensor,
    remapping: Tensor | None,
    pooling: int,
    width: int,
    max_width: int,
) -> list[Feature]:
    features, column = [Feature(*row) for row in layout.tolist()], 0
    remap_size = 0 if remapping is None else len(remapping)
    for number, f in enumerate(features):
        require(
            f.bits in BITS
            and 0 < f.width <= max_width
            and (f.width == width if pooling == NONE else f.column == column)
            and min(f.start, f.rows, f.limit) >= 0
            and f.start % 4 == 0
            and f.start + f.rows * f.shape.row_bytes + SLACK_BYTES <= len(weights)
            and (
                f.limit == f.rows
                if f.remap_start == NO_REMAPPING
                else 0 <= f.remap_start <= remap_size - f.limit
            ),
            f"the layout of feature {number} does not fit the tensors",
        )
        column += f.width
    require(pooling == NONE or column == width, "the layout's widths do not add up to width")
    return features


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
        f"opdeck: offsets {int(offsets[bag])}, {int(offsets[bag + 1])} at position {bag} are no "
        f"bag of table {feature_table_map[number]} (feature {number}): offsets must run from 0 to "
        f"{count}, the number of indices, and never fall"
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
