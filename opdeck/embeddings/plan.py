"""The description of a module's tables and features, without the tables' contents."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder.checks import PREFIX, ArgumentError, refusal
from opdeck.ops.embedding.functions import check_table
from opdeck.ops.embedding.layout import (
    NO_REMAPPING,
    EmbeddingTable,
    Feature,
    lay_out,
    table_starts,
)

POOLINGS = ("sum", "mean", "none")  # in the order of the operator's numbers

Remappings = Sequence[Tensor | None]


@contextmanager
def naming_table(number: int) -> Iterator[None]:
    """Prefix the message of an error in this block with the table's number."""
    try:
        yield
    except ArgumentError as error:
        raise refusal(f"table {number}: ", str(error).removeprefix(PREFIX)) from None
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"table {number}: {error}") from None


@dataclass(frozen=True)
class Plan:
    tables: tuple[EmbeddingTable, ...]
    remap_sizes: tuple[int, ...]
    feature_table_map: tuple[int, ...]
    pooling: str

    def __post_init__(self) -> None:
        if not self.tables or not self.feature_table_map:
            raise ValueError("there must be at least one table and one feature")
        for number, (table, size) in enumerate(zip(self.tables, self.remap_sizes, strict=True)):
            with naming_table(number):
                check_table(table)
                if size < NO_REMAPPING:
                    raise ValueError(f"a remapping cannot have {size} entries")
                if size != NO_REMAPPING and table.rows > 2**31:
                    raise ValueError("a table with a remapping may have at most 2**31 rows")
        for feature, number in enumerate(self.feature_table_map):
            if not 0 <= number < len(self.tables):
                raise ValueError(
                    f"feature_table_map gives feature {feature} table {number}, "
                    f"but there are {len(self.tables)} tables"
                )
        if self.pooling not in POOLINGS:
            raise ValueError(f"pooling must be one of {POOLINGS}, not {self.pooling!r}")
        if self.pooling == "none" and len(set(self.widths)) > 1:
            raise ValueError(
                f"without pooling, all tables need one width, not {sorted(set(self.widths))}"
            )

    @property
    def widths(self) -> list[int]:
        """One for each feature."""
        return [self.tables[number].width for number in self.feature_table_map]

    @property
    def output_width(self) -> int:
        return self.widths[0] if self.pooling == "none" else sum(self.widths)

    @property
    def weight_bytes(self) -> int:
        return table_starts(self.tables)[-1]

    @property
    def remap_lengths(self) -> list[int]:
        return [max(size, 0) for size in self.remap_sizes]

    def features(self) -> list[Feature]:
        return lay_out(self.tables, self.feature_table_map, self.remap_sizes)


def make_plan(
    tables: Iterable[Sequence[int]],
    pooling: str | None,
    feature_table_map: Iterable[int] | None,
    index_remapping: Remappings | None,
) -> tuple[Plan, Tensor]:
    """Returns the validated plan, and all remappings concatenated on the CPU."""
    shapes = []
    for number, table in enumerate(tables):
        with naming_table(number):
            if isinstance(table, Tensor):
                raise TypeError("expected (rows, width, bits); from_float takes tensors")
            shapes.append(EmbeddingTable(*map(operator.index, table)))
    maps = [None] * len(shapes) if index_remapping is None else list(index_remapping)
    if len(maps) != len(shapes):
        raise ValueError(f"index_remapping has {len(maps)} entries for {len(shapes)} tables")
    parts = [torch.empty(0, dtype=torch.int32, device="cpu")]
    for number, (shape, mapping) in enumerate(zip(shapes, maps, strict=True)):
        if mapping is not None:
            with naming_table(number):
                parts.append(_checked_remapping(mapping, shape.rows))
    features = range(len(shapes)) if feature_table_map is None else feature_table_map
    plan = Plan(
        tuple(shapes),
        tuple(NO_REMAPPING if mapping is None else len(mapping) for mapping in maps),
        tuple(map(operator.index, features)),
        "none" if pooling is None else pooling,
    )
    return plan, torch.cat(parts)


def check_output_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in FLOAT_TYPES:
        raise ValueError(f"output_dtype must be one of {FLOAT_TYPES}, not {dtype!r}")
    return dtype


def _checked_remapping(mapping: Tensor, rows: int) -> Tensor:
    mapping = torch.as_tensor(mapping, device="cpu")
    if mapping.dim() != 1 or mapping.dtype not in (torch.int32, torch.int64):
        raise ValueError("a remapping must be a 1-D tensor of int32 or int64")
    outside = ((mapping < -1) | (mapping > min(rows, 2**31) - 1)).nonzero()
    if len(outside):
        index = int(outside[0])
        raise ValueError(
            f"index {index} is remapped to {int(mapping[index])}, which is neither -1 (pruned) "
            f"nor one of the {rows} rows"
        )
    return mapping.int()
