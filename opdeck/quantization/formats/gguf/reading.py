"""Copies a tensor's rows from the file into their final memory, mapping 32 MB at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck.ops.linear.packings.compact import shape_of
from opdeck.ops.linear.packings.layout import TILE, Layout
from opdeck.ops.repack.operators import repack_blocks
from opdeck.quantization.packings.matrix import PackedMatrix
from opdeck.quantization.weight import QuantizedWeight, from_matrix

from .blocks import BLOCK_TYPES, repacking_of
from .header import Header, TensorInfo
from .huge_pages import HugePages
from .widening import WIDENINGS, widen

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_PIECE_BYTES = 32 << 20  # how much of a file is mapped at once
_WIDENED_BYTES = 64 << 10  # for each thread, which needs a hundred times as much memory


class Rows(NamedTuple):
    """Some rows of a stored tensor."""

    header: Header
    name: str
    numbers: Tensor  # `[rows]`, or `[matrices, rows]` with a stack's rows numbered consecutively

    @property
    def info(self) -> TensorInfo:
        return self.header.tensors[self.name]


class Reader:
    def __init__(self) -> None:
        self._memory = HugePages()
        self.on_progress: Callable[[int], object] = lambda nbytes: None

    def floats(self, rows: Rows) -> Tensor:
        """The rows of a float tensor, as `[rows, columns]`."""
        numbers, dtype = rows.numbers.flatten(), FLOATS[rows.info.kind]
        out = self._memory.empty(len(numbers), rows.info.shape[-1] * dtype.itemsize)
        for run, source, within in self._pieces(rows, numbers, _PIECE_BYTES):
            torch.index_select(source, 0, within, out=out[run])
        return out.view(dtype)

    def quantized(self, parts: Sequence[Rows], order: Tensor | None = None) -> QuantizedWeight:
        """One weight whose matrices have the rows of all `parts`, permuted by any `order`.

        Every part but the last must fill whole tiles.
        """
        name, (shape, kind, *_) = parts[0].name, parts[0].info
        if len(shape) not in (2, 3):
            what = "a vector" if len(shape) == 1 else "more than a stack of matrices"
            raise ValueError(f"its tensor {name} is {what} of {kind}, and not of floats")
        if kind not in BLOCK_TYPES and kind not in WIDENINGS:
            raise ValueError(f"its tensor {name} has the type {kind}, which opdeck does not read")
        scheme, bits, group_size, *_ = WIDENINGS.get(kind) or repacking_of(kind)
        layout = Layout(sum(part.numbers.shape[-1] for part in parts), shape[-1], bits, group_size)
        packed = self._memory.empty(*parts[0].numbers.shape[:-1], *shape_of(layout, scheme))
        if order is None:
            self._repack_in_sequence(parts, packed)
        else:
            self._repack_permuted(parts, order, packed)
        return from_matrix(PackedMatrix([packed], scheme.packing, layout), torch.float32)

    def _repack_in_sequence(self, parts: Sequence[Rows], packed: Tensor) -> None:
        shares = packed.split([-(-part.numbers.shape[-1] // TILE) for part in parts], -2)
        for part, share in zip(parts, shares, strict=True):
            if share.is_contiguous() and part.numbers.shape[-1] % TILE == 0:
                self._repack(part, part.numbers.flatten(), share.flatten(0, -2))
            elif share.dim() == 2:
                self._repack(part, part.numbers, share)
            else:
                for numbers, tiles in zip(part.numbers, share, strict=True):
                    self._repack(part, numbers, tiles)

    def _repack(self, rows: Rows, numbers: Tensor, tiles: Tensor) -> None:
        is_widened = rows.info.kind in WIDENINGS
        size = _WIDENED_BYTES * torch.get_num_threads() if is_widened else _PIECE_BYTES
        for run, source, within in self._pieces(rows, numbers, size):
            _convert(tiles[run.start // TILE : run.stop // TILE], source, within, [rows])

    def _repack_permuted(self, parts: Sequence[Rows], order: Tensor, packed: Tensor) -> None:
        """For tiles that mix rows of several parts: each matrix's blocks are first concatenated."""
        for index, tiles in enumerate(packed.view(-1, *packed.shape[-2:])):
            blocks = []
            for part in parts:
                numbers = torch.atleast_2d(part.numbers)[index]
                for _, source, within in self._pieces(part, numbers, _PIECE_BYTES):
                    blocks.append(source.index_select(0, within))
            _convert(tiles, torch.cat(blocks), order, parts)

    def _pieces(
        self, rows: Rows, numbers: Tensor, size: int
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Splits the row numbers into pieces of about `size` bytes.

        Yields each piece's slice of `numbers`, the mapped rows that it spans, and its indices in
        those.
        """
        height = math.prod(rows.info.shape[:-1])
        width = rows.info.nbytes // height
        step = max(size // width // TILE, 1) * TILE
        for start in range(0, len(numbers), step):
            some = numbers[start : start + step]
            first, last = map(int, some.aminmax())
            if first < 0 or last >= height:
                raise IndexError(f"{rows.name} has {height} rows, and not rows {first} to {last}")
            source = rows.header.mapped(rows.name, first * width, (last + 1) * width)
            yield slice(start, start + step), source.view(-1, width), some - first
            self.on_progress(len(some) * width)


def _convert(tiles: Tensor, source: Tensor, numbers: Tensor, parts: Sequence[Rows]) -> None:
    """Fills `tiles` from the rows `numbers` of `source`, which holds the parts' raw blocks."""
    if (kind := parts[0].info.kind) in WIDENINGS:
        is_damaged = widen(tiles, source[numbers], kind)
    else:
        is_damaged = repack_blocks(tiles, source, numbers, *repacking_of(kind).plan)
    if is_damaged:
        names = " or ".join(part.name for part in parts)
        raise ValueError(f"in its tensor {names}, a scale is a NaN or an infinity")
