"""Table-batched lookups in plain torch. `EmbeddingBuilder` describes the operator.

The layout is a tensor too, so every index finds its own table's bits and width in it.
"""

import torch
from torch import Tensor

from opdeck._utils.bits import floats_in
from opdeck._utils.tensors import is_seen_false

from . import bounds
from .layout import HEADER_BYTES, MEAN, NO_REMAPPING, NONE

_VALUES_AT_A_TIME = 2**20


def embedding_lookup(
    weights: Tensor,
    layout: Tensor,
    remapping: Tensor | None,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    status: Tensor | None,
    pooling: int,
    width: int,
    max_width: int,
    dtype: torch.dtype,
) -> Tensor:
    is_invalid = bounds.invalid_features(weights, layout, remapping, pooling, width, max_width)
    widths = bounds.columns_of(layout).width
    if is_seen_false(~is_invalid.any() & ((widths.sum() == width) | (pooling == NONE))):
        bounds.check_layout(is_invalid, layout, pooling, width)
    count, batch = len(indices), (len(offsets) - 1) // len(layout)
    if not batch:
        return weights.new_zeros(0, width, dtype=dtype)

    bad_bags, lengths, size = _bags(offsets, count, pooling)
    positions, bags, is_used = _positions(offsets[:-1].long(), lengths, size, count)
    features = torch.arange(len(layout), device=layout.device).repeat_interleave(batch)
    owners = layout.masked_fill(is_invalid[:, None], 0)[features[bags]]  # all its indices are bad
    rows = _find_rows(bounds.columns_of(owners), remapping, indices[positions].long())
    counts = torch.stack([((rows == bounds.BAD) & is_used).sum(), bad_bags.sum()])
    if status is None:
        request = (weights, layout, remapping, indices, offsets)
        bounds.raise_for(counts, request, (pooling, width, max_width))
    else:
        status += counts

    is_read, step = is_used & (rows >= 0), max(1, _VALUES_AT_A_TIME // max_width)
    targets = positions if pooling == NONE else bags
    sums = weights.new_zeros(
        count if pooling == NONE else len(lengths), max_width, dtype=torch.float32
    )
    for first in range(0, size, step):
        piece = slice(first, first + step)
        values = _decode(weights, owners[piece], rows[piece], max_width)
        if per_sample_weights is not None:
            values = values * per_sample_weights[positions[piece], None]
        values = values.masked_fill(~is_read[piece, None], 0)
        sums = sums.to(values.dtype).index_add_(0, targets[piece], values)
    if pooling == MEAN:
        sums = sums / lengths.clamp(min=1)[:, None]
    return (sums if pooling == NONE else _side_by_side(sums, widths, width)).to(dtype)


def _bags(offsets: Tensor, count: int, pooling: int) -> tuple[Tensor, Tensor, int]:
    """A mask of the bad bags, each bag's length, and a bound on the sum of the lengths."""
    bad = bounds.bad_bags(offsets, count)
    lengths = offsets.long().diff().masked_fill(bad.any() if pooling == NONE else bad, 0)
    # Good bags around a bad one may overlap, and so exceed `count`. Only the host can size that.
    if is_seen_false(lengths.sum() <= count):
        return bad, lengths, int(lengths.sum())
    overflows = (lengths.cumsum(0) > count) & (lengths > 0)
    return bad | overflows, lengths.masked_fill(overflows, 0), count


def _positions(starts: Tensor, lengths: Tensor, size: int, count: int) -> tuple[Tensor, ...]:
    """For `size` slots, bag after bag: the index's position, its bag, and whether it is used."""
    ends, place = lengths.cumsum(0), torch.arange(size, device=starts.device)
    bags = _run_of_each(ends, size)
    positions = place + (starts - ends + lengths)[bags]
    return positions.clamp(0, count - 1), bags, place < ends[-1]


def _run_of_each(ends: Tensor, size: int) -> Tensor:
    """For each of `size` positions, the number of the run that has it, given the runs' ends."""
    marks = ends.new_zeros(size + 1).index_add(
        0, ends[:-1].clamp(0, size), torch.ones_like(ends[1:])
    )
    return marks.cumsum(0)[:size]


def _find_rows(f: bounds.Columns, remapping: Tensor | None, indices: Tensor) -> Tensor:
    inside = (indices >= 0) & (indices < f.limit)
    if remapping is not None and len(remapping):
        is_mapped = inside & (f.remap_start != NO_REMAPPING)
        mapped = remapping[(f.remap_start + indices).masked_fill(~is_mapped, 0)].long()
        indices = mapped.where(is_mapped, indices)
        inside = inside & (indices >= bounds.PRUNED) & (indices < f.rows)
    return indices.masked_fill(~inside, bounds.BAD)


def _decode(weights: Tensor, owners: Tensor, rows: Tensor, width: int) -> Tensor:
    """Returns `[rows, width]`. Values past a narrower table's width, or of row < 0, are junk."""
    f = bounds.columns_of(owners[:, :, None])
    start, lane = f.start + rows[:, None] * bounds.row_bytes(f), torch.arange(4, device=rows.device)

    def four_bytes(at: Tensor) -> Tensor:
        return weights[(at[..., None] + lane).clamp(0, len(weights) - 1)]

    scale, bias = floats_in(four_bytes(start).view(-1, 2, 2), torch.float16).split(1, 1)
    bit = torch.arange(width, device=rows.device) * f.bits
    data = four_bytes(start + HEADER_BYTES * (f.bits <= 8) + (bit >> 3))
    codes = (data[..., 0].long() << 8 - (bit & 7) >> 8) & (
        (torch.ones_like(f.bits) << f.bits.clamp(max=8)) - 1
    )
    halves, singles = floats_in(data[..., :2], torch.float16), floats_in(data, torch.float32)
    return torch.where(f.bits <= 8, codes * scale + bias, halves.where(f.bits == 16, singles))


def _side_by_side(sums: Tensor, widths: Tensor, width: int) -> Tensor:
    ends, widest = widths.cumsum(0), sums.shape[1]
    feature = _run_of_each(ends, width)
    within = torch.arange(width, device=sums.device) - (ends - widths)[feature]
    by_sample = sums.view(len(widths), -1, widest).transpose(0, 1).flatten(1)
    return by_sample.index_select(1, feature * widest + within.clamp(0, widest - 1))
