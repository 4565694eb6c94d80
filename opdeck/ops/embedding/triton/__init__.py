"""Table-batched lookups on a GPU: one launch for every feature, whatever their tables' bits.

FBGEMM's rows are not 16-byte aligned, so a thread loads 4 bytes at a time.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck.op_builder import Sample
from opdeck.op_builder.checks import require
from opdeck.ops._common.triton import contiguous, divide_up, launch, power_of_two
from opdeck.ops.embedding import bounds
from opdeck.ops.embedding.layout import (
    MEAN,
    NO_REMAPPING,
    NONE,
    SUM,
    EmbeddingTable,
    lay_out,
    table_starts,
)

from . import programs

_TILE = 1024  # values that a program has in flight
_NARROWEST, _WIDEST = 64, 256  # of a program's block of columns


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
    request = (indices, offsets, per_sample_weights)
    require(weights.data_ptr() % 4 == 0, "weights must start at a multiple of 4 bytes")
    device, count, bags = weights.device, len(indices), len(offsets) - 1
    output = weights.new_empty(
        count if pooling == NONE else bags // len(layout), width, dtype=dtype
    )
    if bags == 0:
        return output

    counts = layout.new_zeros(2) if status is None else status
    block = min(max(power_of_two(max_width), _NARROWEST), _WIDEST)
    rows = _TILE // block
    slots = batch = bags // len(layout)
    dropped = None
    if pooling == NONE:
        slots, dropped = divide_up(count, rows * len(layout)), layout.new_zeros(1)
        args = (offsets.contiguous(), count, bags, dropped, counts, _TILE)
        launch(programs.count_bad_bags, device, divide_up(bags, _TILE), *args)
    remap_size = 0 if remapping is None else len(remapping)
    table_args = (weights, layout.contiguous(), remapping, len(weights), remap_size, max_width)
    request_args = (*map(contiguous, request), count, bags, batch)
    other_args = (slots, dropped, counts, output, width, pooling, rows, block)
    grid = len(layout) * slots * divide_up(max_width, block)
    launch(programs.look_up, device, grid, *table_args, *request_args, *other_args, num_warps=2)

    if status is None:
        inputs = (weights, layout, remapping, indices, offsets)
        bounds.raise_for(counts, inputs, (pooling, width, max_width))
    return output


def typical_calls() -> Iterator[Sample]:
    tables = [EmbeddingTable(1024, 128)] * 2
    weights = torch.empty(table_starts(tables)[-1], dtype=torch.uint8)
    layout = torch.tensor(lay_out(tables, [0, 1], [NO_REMAPPING] * 2))
    indices, offsets, status = (torch.zeros(size, dtype=torch.int64) for size in (64, 17, 2))
    for label, remapping, scales, pooling, width, dtype in (
        ("sum", None, None, SUM, 256, torch.float32),
        ("weighted mean, pruned", indices.int(), indices.float(), MEAN, 256, torch.float16),
        ("unpooled", None, None, NONE, 128, torch.bfloat16),
    ):
        args = (weights, layout, remapping, indices, offsets, scales, status, pooling, width, 128)
        yield Sample("embedding_lookup", (*args, dtype), label)
