"""Checks a request to trainable tables, and takes it apart by feature."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opdeck.op_builder.checks import require
from opdeck.ops.embedding import EmbeddingTable, bounds
from opdeck.ops.embedding.layout import NO_REMAPPING, lay_out


def check_request(
    tables: Sequence[Tensor], feature_table_map: Sequence[int], indices: Tensor, offsets: Tensor
) -> None:
    """Raises for the first bad offset or index, with the inference module's messages."""
    indices, offsets = indices.cpu(), offsets.cpu()
    shapes = [EmbeddingTable(len(table), table.shape[1], 32) for table in tables]
    layout = lay_out(shapes, feature_table_map, [NO_REMAPPING] * len(shapes))
    bounds.raise_first_fault(torch.tensor(layout, device="cpu"), None, indices, offsets)
    require(int(offsets[0]) == 0, "offsets must start at 0, even with no bag")


def indices_per_feature(features: int, offsets: Tensor) -> list[int]:
    batch = (len(offsets) - 1) // features
    return offsets[::batch].diff().tolist() if batch else [0] * features


def by_feature(
    feature_table_map: Sequence[int], indices: Tensor, offsets: Tensor
) -> list[tuple[int, Tensor]]:
    """Each feature's table and indices."""
    counts = indices_per_feature(len(feature_table_map), offsets)
    return list(zip(feature_table_map, indices.split(counts), strict=True))
