"""Table-batched lookups in plain torch. `EmbeddingBuilder` describes the operator."""

import torch
from torch import Tensor

from . import faults
from .layout import BAD_BAGS, BAD_INDICES, MEAN, NONE, table_rows
from .rows import dequantize_embedding_rows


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
    features = faults.checked_features(weights, layout, remapping, pooling, width, max_width)
    if status is None:
        faults.raise_first_fault(layout, remapping, indices, offsets)
    bad_bags = faults.bad_bags(offsets, len(indices))
    if status is not None:
        status[BAD_BAGS] += bad_bags.sum()
    dropped = bad_bags.any() if pooling == NONE else bad_bags
    batch = len(bad_bags) // len(features)
    starts = offsets[:-1].long().reshape(len(features), batch)
    lengths = offsets.long().diff().masked_fill(dropped, 0).view(len(features), batch)

    output = weights.new_zeros(len(indices) if pooling == NONE else batch, width, dtype=dtype)
    for feature, start, length in zip(features, starts, lengths, strict=True):
        positions, bags = faults.positions_in(start, length)
        rows = faults.find_rows(feature, remapping, indices[positions])
        if status is not None:
            status[BAD_INDICES] += (rows == faults.BAD).sum()
        rows, bags, positions = (tensor[rows >= 0] for tensor in (rows, bags, positions))
        stored = table_rows(weights, feature.start, feature.shape)[rows]
        values = dequantize_embedding_rows(stored, feature.width, feature.bits)
        if pooling == NONE:
            output[positions] = values.to(dtype)
            continue
        if per_sample_weights is not None:
            values = values * per_sample_weights[positions, None]
        pooled = values.new_zeros(batch, feature.width).index_add_(0, bags, values)
        if pooling == MEAN:
            pooled = pooled / length.clamp(min=1)[:, None]
        output[:, feature.column : feature.column + feature.width] = pooled
    return output
