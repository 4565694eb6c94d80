"""Planes: the packing that a GPU's tensor cores read.

- `words` is int16 `[tiles, runs, 16 rows * 32]`. A tile is 16 output rows, and a run is 64 columns
  of int8 or 128 of int4. Word `j` of a row holds column `j` of each of the run's blocks of 32, from
  its low bits up. So one shift of a run gives a whole block, in order, with one scale for each row.
- `grid` is `[tiles, groups, 16 rows, 1 or 2]`: int8's fp32 scale, or int4's scale and offset.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .layout import BLOCK, TILE, Codes, Layout, place_of


def takes(layout: Layout) -> bool:
    return layout.groups == 1 or layout.group_size % BLOCK == 0


def runs_of(layout: Layout) -> int:
    return -(-layout.in_features * layout.bits // (16 * BLOCK))


def shapes_of(layout: Layout) -> tuple[tuple[int, ...], ...]:
    tiles, entries = -(-layout.out_features // TILE), 8 // layout.bits
    return (tiles, runs_of(layout), TILE * BLOCK), (tiles, layout.groups, TILE, entries)


def to_planes(codes: Codes, layout: Layout) -> tuple[Tensor, Tensor]:
    bits, runs, spare = layout.bits, runs_of(layout), -len(codes.values) % TILE
    padding = (0, runs * 16 // bits * BLOCK - layout.in_features, 0, spare)
    fields = F.pad(codes.values.to(torch.uint8), padding).view(-1, TILE, runs, 16 // bits, BLOCK)
    words = fields[..., 0, :].short()
    for plane in range(1, 16 // bits):
        words |= fields[..., plane, :].short() << plane * bits
    grid = F.pad(codes.grid, (0, 0, 0, 0, 0, spare)).unflatten(0, (-1, TILE))
    return words.transpose(1, 2).flatten(2).contiguous(), grid.transpose(1, 2).contiguous()


def from_planes(words: Tensor, grid: Tensor, layout: Layout, rows: Tensor | None = None) -> Codes:
    """All rows, or those with these numbers."""
    rows = torch.arange(layout.out_features, device=words.device) if rows is None else rows
    tile, line = place_of(rows)
    own = words.unflatten(-1, (TILE, BLOCK))[tile, :, line]
    own = own.int() & 0xFFFF  # XLA shifts a negative number towards zero
    planes = [own >> shift & 2**layout.bits - 1 for shift in range(0, 16, layout.bits)]
    values = torch.stack(planes, 2).flatten(1)[:, : layout.in_features]
    return Codes.on_grid(values, grid[tile, :, line])
