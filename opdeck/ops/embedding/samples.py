"""The inputs on which every embedding kernel is checked."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import scaled_rows, with_gaps

from .functions import fill_random_embedding_rows
from .layout import (
    BITS,
    MEAN,
    NO_REMAPPING,
    NONE,
    SUM,
    EmbeddingTable,
    lay_out,
    table_rows,
    table_starts,
)


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    def sample(label: str, widths: Sequence[int], pooling: int, **options: Any) -> Sample:
        tables = [EmbeddingTable(9 + bits, width, bits) for width in widths for bits in BITS]
        arguments = lookup_arguments(generator, tables, pooling, **options)
        return Sample("embedding_lookup", arguments, f"{label}, pooling {pooling}")

    yield sample("plain", [83], SUM, batch=19)
    everything = {"weighted": True, "pruned": True, "is_strided": True}
    yield sample("everything", [32], MEAN, faults="indices and bags", **everything)
    yield sample("bf16 from int32", [19], NONE, dtype=torch.bfloat16, index=torch.int32)
    if quick:
        return
    # Every count of vectors that a kernel holds at once, and rows that take several passes.
    widths = [1, 3, 8, 12, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 100, 112, 128, 129, 300]
    yield sample("many widths", widths, SUM, batch=2)
    for width in (1, 3, 128):
        yield sample(f"width {width}", [width], NONE)
    for pooling in (SUM, MEAN, NONE):
        for dtype in FLOAT_TYPES:
            yield sample(str(dtype), [24], pooling, dtype=dtype, weighted=pooling != NONE)
        yield sample("pruned, int32", [7], pooling, pruned=True, index=torch.int32)
        yield sample("bad indices", [7], pooling, pruned=True, faults="indices")
        yield sample("bad bags", [7], pooling, faults="indices and bags", index=torch.int32)
        yield sample("an empty batch", [7], pooling, batch=0)
        yield sample("only empty bags", [7], pooling, longest=0)
        yield sample("strided inputs", [7], pooling, is_strided=True, weighted=pooling != NONE)
    for dtype in FLOAT_TYPES:
        yield sample(
            f"long bags, {dtype}", [33], MEAN, batch=1, longest=200, weighted=True, dtype=dtype
        )


def lookup_arguments(
    generator: torch.Generator,
    tables: list[EmbeddingTable],
    pooling: int,
    *,
    batch: int = 3,
    longest: int = 5,
    dtype: torch.dtype = torch.float32,
    index: torch.dtype = torch.int64,
    weighted: bool = False,
    pruned: bool = False,
    faults: str = "",
    is_strided: bool = False,
) -> tuple[Any, ...]:
    def integers(low: int, high: int, count: int) -> torch.Tensor:
        return torch.randint(low, high, (count,), generator=generator)

    def strided(tensor: torch.Tensor) -> torch.Tensor:
        return with_gaps(tensor) if is_strided else tensor

    starts = table_starts(tables)
    weights = torch.full((starts[-1],), 255, dtype=torch.uint8)  # NaNs between the tables
    for start, table in zip(starts, tables, strict=False):
        rows = table_rows(weights, start, table)
        fill_random_embedding_rows(rows, table.width, table.bits, generator)
    # Every other table is pruned, and the last feature shares the first table.
    sizes = [41 if pruned and t % 2 == 0 else NO_REMAPPING for t in range(len(tables))]
    maps = [integers(-3, t.rows, n).clamp(-1) for t, n in zip(tables, sizes, strict=True) if n > 0]
    features = lay_out(tables, [*range(len(tables)), 0], sizes)

    lengths = integers(0, longest + 1, len(features) * batch)
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    counts = lengths.view(len(features), batch).sum(1).tolist()
    parts = [integers(0, f.limit, count) for f, count in zip(features, counts, strict=True)]
    for feature, part in zip(features, parts, strict=True):
        part[-1:] = feature.limit - 1  # the end of its table or its remapping
    if "indices" in faults:
        for feature, part in zip(features, parts, strict=True):
            part[:1], part[3:4], part[5:6] = feature.limit, -1, torch.iinfo(index).max
            if index is torch.int64:
                part[2:3] += 2**32  # a good index, if it is narrowed to 32 bits
    if "bags" in faults:
        offsets[2], offsets[7] = -4, torch.iinfo(index).max
    indices = torch.cat(parts)
    scales = scaled_rows(generator, len(indices), 1, dtype=dtype, scales=(1.0, 1e-3, 30.0))
    widths = [feature.width for feature in features]
    return (
        weights,
        strided(torch.tensor(features)),
        torch.cat(maps).int() if maps else None,
        strided(indices.to(index)),
        strided(offsets.to(index)),
        strided(scales[:, 0]) if weighted else None,
        torch.tensor([10, 20]) if faults else None,
        pooling,
        max(widths) if pooling == NONE else sum(widths),
        max(widths),
        dtype,
    )
