"""One operator for every kind of block, which a plan describes."""

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import Output, check_dtype, check_shape, require
from opdeck.ops.linear.packings.layout import TILE

from . import reference

_MAX_BLOCK_BYTES = 1024


def _outputs(
    out: Tensor, source: Tensor, rows: Tensor, block_bytes: int, items: list[int], moves: list[int]
) -> Output:
    check_dtype(out, torch.uint8, "out")
    check_dtype(source, torch.uint8, "source")
    check_dtype(rows, torch.int64, "rows")
    require(source.dim() == 2 and rows.dim() == 1, "source must be a matrix, and rows a vector")
    fits = 1 <= block_bytes <= _MAX_BLOCK_BYTES and source.shape[1] % block_bytes == 0
    require(fits, "block_bytes must be from 1 to 1024, and divide a row of source")
    is_whole = len(items) > 0 and len(items) % 4 == 0 and len(moves) % 3 == 0
    require(is_whole, "items must have four numbers for each, and moves three")
    are_words = all(0 <= number < 2**32 for number in (*items, *moves))
    require(are_words, "the numbers of items and moves must have 32 bits and no sign")
    require(set(items[::4]) <= {1, 2, 4}, "an item must have 1, 2 or 4 bytes")
    require(3 * sum(items[1::4]) == len(moves), "the items must use up the moves")
    is_inside = 4 * max(moves[::3], default=0) < block_bytes and max(moves[1::3], default=0) < 32
    require(is_inside, "a move must take a word of the block, and rotate it by less than 32")
    tile_bytes = source.shape[1] // block_bytes * TILE * sum(items[::4])
    check_shape(out, (-(-rows.shape[0] // TILE), tile_bytes), "out")
    require(out.is_contiguous(), "out must be contiguous")
    return Output((), torch.bool)


repack_blocks = Operator(
    "repack_blocks(Tensor(a!) out, Tensor source, Tensor rows, int block_bytes, int[] items,"
    " int[] moves) -> Tensor",
    outputs=_outputs,
    reference=reference.repack_blocks,
    host_only=True,
)


class RepackBuilder(OpBuilder):
    """Builds the conversion between a GGUF file's blocks and tiles. It has no public function.

    The operator `repack_blocks` fills the tiles `out` from `source[rows]`, as plan.py describes,
    and pads the last tile with zeros. It returns whether any block was flagged.
    """

    NAME = "repack"
    sources = ("cpu/kernel.cpp",)
    operators = (repack_blocks,)
