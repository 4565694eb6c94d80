"""What a module can be built from: float tables and quantized rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from opdeck.embeddings.plan import naming_table
from opdeck.ops.embedding.functions import check_table, quantize_into, shape_of
from opdeck.ops.embedding.layout import HEADER_BYTES, EmbeddingTable, table_starts

T = TypeVar("T")
FloatTable = Tensor | nn.EmbeddingBag | nn.Embedding
QuantizedTable = Tensor | tuple[Tensor, Tensor | None]

_FBGEMM_GPU_ALIGNMENT = 16
_BYTES_AT_A_TIME = 4 << 20


class Source(NamedTuple):
    shape: EmbeddingTable
    device: torch.device
    # `write(target, first)` fills `target` with the table's encoded rows, from row `first` on.
    write: Callable[[Tensor, int], None]


class _Unset(str):
    """A default value that can be told apart from the same string passed explicitly."""


DEFAULT_POOLING = _Unset("sum")


def listed(tables: Iterable[T]) -> list[T]:
    if isinstance(tables, (nn.EmbeddingBag, nn.Embedding)) or (
        isinstance(tables, Tensor) and tables.dim() != 3
    ):
        raise TypeError("tables must be a list, even of one table")
    return list(tables)


def float_sources(tables: Sequence[FloatTable], bits: int | Sequence[int]) -> list[Source]:
    sources = []
    for number, (table, own_bits) in enumerate(zip(tables, _each(bits, len(tables)), strict=True)):
        with naming_table(number):
            if isinstance(table, (nn.EmbeddingBag, nn.Embedding)):
                table = _weight_of(table)
            sources.append(_float_source(table, own_bits))
    return sources


def pooling_for(tables: Sequence[FloatTable], pooling: str | None) -> str | None:
    modes = {table.mode for table in tables if isinstance(table, nn.EmbeddingBag)}
    if pooling is not DEFAULT_POOLING:
        return pooling
    if len(modes) > 1 or "max" in modes:
        raise ValueError(
            f"the modules' modes are {sorted(modes)}, but all must be sum, or all mean: "
            "choose with pooling="
        )
    return modes.pop() if modes else "sum"


def quantized_sources(
    tables: Sequence[QuantizedTable], bits: int | Sequence[int], widths: int | Sequence[int] | None
) -> list[Source]:
    sources = []
    settings = zip(
        tables, _each(bits, len(tables)), _each(widths, len(tables), "widths"), strict=True
    )
    for number, (table, own_bits, width) in enumerate(settings):
        with naming_table(number):
            sources.append(_quantized_source(table, own_bits, width))
    return sources


def weights_in_pieces(sources: Sequence[Source]) -> Iterator[Tensor]:
    """The bytes of a module's one buffer, in order, with the zeros after each table."""
    starts = table_starts([source.shape for source in sources])
    for number, (shape, _, write) in enumerate(sources):
        step = max(1, _BYTES_AT_A_TIME // shape.row_bytes)
        for first in range(0, shape.rows, step):
            count = min(step, shape.rows - first)
            rows = torch.empty(count, shape.row_bytes, dtype=torch.uint8, device="cpu")
            with naming_table(number):
                write(rows, first)
            yield rows
        gap = starts[number + 1] - starts[number] - shape.rows * shape.row_bytes
        yield torch.zeros(gap, dtype=torch.uint8, device="cpu")


def _each(value: T | Iterable[T], count: int, name: str = "bits") -> list[T]:
    """One value for all tables, or one for each."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [value] * count
    if len(values := list(value)) != count:
        raise ValueError(f"{name} has {len(values)} entries for {count} tables")
    return values


def _weight_of(module: nn.EmbeddingBag | nn.Embedding) -> Tensor:
    if module.max_norm is not None:
        raise ValueError("max_norm is not supported: renormalise the weight and pass that")
    # A bag leaves its padding out, even from a mean's count. A zero row does as much for a sum.
    padded = isinstance(module, nn.EmbeddingBag) and module.padding_idx is not None
    if padded and (module.mode != "sum" or module.weight[module.padding_idx].any()):
        raise ValueError("padding_idx is supported only with mode='sum' and a zero row")
    return module.weight


def _float_source(table: Tensor, bits: int) -> Source:
    def write(target: Tensor, first: int) -> None:
        quantize_into(target, table, bits, first)

    return Source(shape_of(table, bits), table.device, write)


def _quantized_source(table: QuantizedTable, bits: int, width: int | None) -> Source:
    check_table(EmbeddingTable(0, 1, bits))
    header = HEADER_BYTES if bits <= 8 else 0
    # The parts lie side by side in a row.
    if isinstance(table, (tuple, list)) and len(table) == 2:
        values, scale_bias = table
        if header and scale_bias is None:
            raise ValueError(f"a table of {bits} bits needs its scale_bias")
        parts = [values] if scale_bias is None else [scale_bias, values]
    else:
        parts = [table]
    if not all(isinstance(p, Tensor) and p.dtype == torch.uint8 and p.dim() == 2 for p in parts):
        raise TypeError("rows must be a 2-D uint8 tensor, or a pair (values, scale_bias) of them")
    rows, given = len(parts[-1]), sum(part.shape[1] for part in parts)
    if len(parts) == 2 and parts[0].shape != (rows, header):
        raise ValueError(f"scale_bias must have shape {[rows, header]}, not {list(parts[0].shape)}")
    shape = EmbeddingTable(rows, (given - header) * 8 // bits if width is None else width, bits)
    check_table(shape)
    size = shape.row_bytes
    if given != size and (width is None or given != size + -size % _FBGEMM_GPU_ALIGNMENT):
        raise ValueError(f"{shape.width} values in {bits} bits take {size} bytes, not {given}")

    def write(target: Tensor, first: int) -> None:
        own = slice(first, first + len(target))
        if len(parts) == 2:
            target[:, :header] = parts[0][own]
            target = target[:, header:]
        target.copy_(parts[-1][own, : target.shape[1]])

    return Source(shape, parts[-1].device, write)
