"""A compact matrix as it is stored: its tiles, and a few numbers that say how to read them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opdeck.ops.linear.packings import compact
from opdeck.ops.linear.packings.layout import Layout
from opdeck.ops.linear.packings.schemes import NUMBERED, SCHEMES, Scheme

from .matrix import PackedMatrix


def numbers_of(matrix: PackedMatrix) -> list[int]:
    """The integers that describe a compact matrix: its layout, then its levels and scales."""
    return [*matrix.layout, *map(int, SCHEMES[matrix.packing])]


def described_by(numbers: Sequence[int]) -> tuple[Layout, Scheme]:
    """The inverse of `numbers_of`. It raises `ValueError` for numbers that describe no matrix."""
    if (scheme := NUMBERED.get(tuple(numbers[4:]))) is None:  # type: ignore[arg-type]
        raise ValueError(f"its format {list(numbers)} names no scheme that this opdeck knows")
    layout = checked_layout(numbers[:4])
    if obstacle := compact.obstacle(layout, scheme):
        raise ValueError(f"its format {list(numbers)} is damaged: {obstacle}")
    return layout, scheme


def checked_layout(numbers: Sequence[int]) -> Layout:
    if len(numbers) != 4 or not all(type(number) is int and number > 0 for number in numbers):
        raise ValueError(f"its format has the layout {list(numbers)}, which is damaged")
    return Layout(*numbers)


def check_tiles(tiles: Tensor, shape: Sequence[int]) -> None:
    if (tiles.dtype, list(tiles.shape)) != (torch.uint8, list(shape)):
        raise ValueError(
            f"packed is {tiles.dtype} {list(tiles.shape)}, not torch.uint8 {list(shape)}"
        )


def compact_matrix(tiles: Tensor, layout: Layout, scheme: Scheme) -> PackedMatrix:
    """Wrap the stored tiles of a matrix or a stack. It raises `ValueError` if they do not fit."""
    check_tiles(tiles, (*tiles.shape[:-2][:1], *compact.shape_of(layout, scheme)))
    return PackedMatrix([tiles.contiguous()], scheme.packing, layout)
