"""Where tables lie in the one buffer that holds them all."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

BITS = (2, 4, 8, 16, 32)
HEADER_BYTES = 4  # a quantized row starts with its fp16 scale and bias
SLACK_BYTES = 64  # readable after every table, so that a row's last vector needs no mask
MAX_WIDTH = 2**24
NO_REMAPPING = -1
_ALIGNMENT = 128

SUM, MEAN, NONE = 0, 1, 2  # the values of the operator's `pooling`
BAD_INDICES, BAD_BAGS = 0, 1  # the entries of its `status`


class EmbeddingTable(NamedTuple):
    """A table's shape.

    `width` is from 1 to `2**24`. `bits` is 2, 4 or 8 for quantized rows, 16 for fp16 and 32 for
    fp32.
    """

    rows: int
    width: int
    bits: int = 8

    @property
    def row_bytes(self) -> int:
        """The size of one stored row, with its scale and bias."""
        return (self.width * self.bits + 7) // 8 + (HEADER_BYTES if self.bits <= 8 else 0)


class Feature(NamedTuple):
    """One row of the operator's `layout`. core.h has the same struct."""

    table: int  # only named in errors
    start: int  # of the table in `weights`, in bytes; a multiple of 4
    rows: int
    width: int
    bits: int
    column: int  # of the pooled output: the sum of the earlier features' widths
    remap_start: int  # in `remapping`, or NO_REMAPPING
    limit: int  # indices lie below it: the remapping's length, or else `rows`

    @property
    def shape(self) -> EmbeddingTable:
        return EmbeddingTable(self.rows, self.width, self.bits)


def table_starts(tables: Sequence[EmbeddingTable]) -> list[int]:
    """Each table's first byte, and then the size of the buffer."""
    starts = [0]
    for table in tables:
        size = table.rows * table.row_bytes + SLACK_BYTES
        starts.append(starts[-1] + size + -size % _ALIGNMENT)
    return starts


def table_rows(weights: Tensor, start: int, table: EmbeddingTable) -> Tensor:
    """A view of the table's bytes, `[rows, row_bytes]`."""
    return weights[start : start + table.rows * table.row_bytes].view(table.rows, table.row_bytes)


def lay_out(
    tables: Sequence[EmbeddingTable], feature_table_map: Sequence[int], remap_sizes: Sequence[int]
) -> list[Feature]:
    """`remap_sizes` has each table's remapping length, or NO_REMAPPING."""
    starts = table_starts(tables)
    remaps, remap_start = [], 0
    for table, size in zip(tables, remap_sizes, strict=True):
        remaps.append((NO_REMAPPING, table.rows) if size == NO_REMAPPING else (remap_start, size))
        remap_start += max(size, 0)
    features, column = [], 0
    for t in feature_table_map:
        features.append(Feature(t, starts[t], *tables[t], column, *remaps[t]))
        column += tables[t].width
    return features
