"""Tiles: the packing that the linear kernels read, and that a state dict holds on any device.

A weight is one uint8 tensor `[tiles, groups, 64 + blocks * 64 * bits]`:

- A tile is 16 output rows. A group is `group_size` input columns, padded to whole blocks of 32.
- A group starts with a 4-byte word for each row: the fp32 scale for int8; the bf16 scale and then
  the bf16 offset for int4. A weight is `code * scale + offset`.
- A wide int4 group, for values that bf16 cannot hold, is 64 bytes longer. It starts with each row's
  fp32 scale, and then each row's fp32 offset.
- An int8 block is `[8 quads, 16 rows, 4 columns]` of codes in [-128, 127], so that one vector
  instruction takes a four-column dot product for each of many rows.
- An int4 block is `[4 quads, 16 rows, 4 columns]` of bytes: the low half of a byte is a code in
  [0, 15] for the first 16 columns, and the high half for the other 16.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.bits import bit_cast, floats_in

TILE = 16
BLOCK = 32
HEADER = 4 * TILE
# What tiles hold: the bits of a code, the numbers that a group has, and their dtype.
TILED_SCHEMES = ((8, 1, torch.float32), (4, 2, torch.bfloat16), (4, 2, torch.float32))


class Codes(NamedTuple):
    """A matrix in no packing: a byte for each code, and a scale and offset for each group."""

    values: Tensor  # int8 without an offset, and uint8 with one
    scale: Tensor
    offset: Tensor | None
    # Where those are small multiples (schemes.py): fp16 `[rows, runs of 256 columns, 1 or 2]`.
    units: Tensor | None = None

    @property
    def grid(self) -> Tensor:
        """`[rows, groups, 1 or 2]`."""
        return torch.stack([part for part in (self.scale, self.offset) if part is not None], -1)

    @classmethod
    def on_grid(cls, values: Tensor, grid: Tensor) -> "Codes":
        if grid.shape[-1] == 1:
            return cls(values.to(torch.int8), grid[..., 0], None)
        return cls(values.to(torch.uint8), grid[..., 0], grid[..., 1])


class Layout(NamedTuple):
    """The last four arguments of each operator."""

    out_features: int
    in_features: int
    bits: int
    group_size: int

    @property
    def groups(self) -> int:
        return -(-self.in_features // self.group_size)

    @property
    def blocks(self) -> int:
        """In each group."""
        return -(-self.group_size // BLOCK)

    @property
    def shape(self) -> tuple[int, int, int]:
        return -(-self.out_features // TILE), self.groups, HEADER + self.blocks * 64 * self.bits

    def is_wide(self, weight: Tensor) -> bool:
        return self.bits == 4 and weight.shape[-1:] == (self.shape[-1] + HEADER,)

    def shape_like(self, weight: Tensor) -> tuple[int, int, int]:
        *leading, size = self.shape
        return *leading, size + HEADER * self.is_wide(weight)  # type: ignore[return-value]

    def to_groups(self, rows: Tensor) -> Tensor:
        """[..., in_features] as [..., groups, blocks * 32], padded with zeros."""
        rows = F.pad(rows, (0, self.groups * self.group_size - self.in_features))
        groups = rows.unflatten(-1, (self.groups, self.group_size))
        return F.pad(groups, (0, self.blocks * BLOCK - self.group_size))

    def from_groups(self, groups: Tensor) -> Tensor:
        return groups[..., : self.group_size].flatten(-2)[..., : self.in_features]


def fits_tiles(codes: Codes, layout: Layout) -> bool:
    return (layout.bits, 1 if codes.offset is None else 2, codes.scale.dtype) in TILED_SCHEMES


def to_tiles(codes: Codes, layout: Layout) -> Tensor:
    header = bit_cast(codes.grid, torch.uint8)
    padding = (0, 0, 0, 0, 0, -len(header) % TILE)
    header = F.pad(header, padding).view(-1, TILE, layout.groups, header.shape[-1] // 4, 4)
    header = header.permute(0, 2, 3, 1, 4)
    quads = F.pad(layout.to_groups(codes.values.to(torch.uint8)), padding).view(
        -1, TILE, layout.groups, layout.blocks, 8, 4
    )
    if layout.bits == 4:
        quads = quads[..., :4, :] | quads[..., 4:, :] << 4
    return torch.cat([header.flatten(2), quads.permute(0, 2, 3, 4, 1, 5).flatten(2)], -1)


def place_of(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's tile, and its number within it."""
    return rows >> TILE.bit_length() - 1, rows & TILE - 1


def from_tiles(weight: Tensor, layout: Layout, rows: Tensor | None = None) -> Codes:
    """All rows, or those with these numbers."""
    rows = torch.arange(layout.out_features, device=weight.device) if rows is None else rows
    tile, line = place_of(rows)
    words = weight.unflatten(-1, (-1, TILE, 4))[tile, :, :, line]
    lines = 1 + layout.is_wide(weight)
    header, quads = words[:, :, :lines], words[:, :, lines:]
    if layout.bits == 4:
        quads = quads.unflatten(2, (layout.blocks, 4))
        quads = torch.cat([quads & 15, quads >> 4], 3)
    dtype = torch.bfloat16 if layout.bits == 4 and lines == 1 else torch.float32
    grid = floats_in(header.flatten(2).unflatten(2, (-1, dtype.itemsize)), dtype).to(dtype)
    return Codes.on_grid(layout.from_groups(quads.flatten(2)), grid)
