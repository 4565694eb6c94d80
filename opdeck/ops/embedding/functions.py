"""Rows in FBGEMM's inference format: an fp16 scale, an fp16 bias, then codes from the low bits up.

A value is `code * scale + bias`. fp16 and fp32 rows are just their values.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck._utils.bits import bit_cast
from opdeck.op_builder.checks import refusal
from opdeck.ops.quantizer import reference as quantizer

from .layout import BITS, HEADER_BYTES, MAX_WIDTH, EmbeddingTable

_FLOAT_ROWS = {16: torch.float16, 32: torch.float32}
_RANDOM_SCALES = {8: (0.001, 0.01), 4: (0.01, 0.1), 2: (0.1, 1.0)}
_VALUES_AT_A_TIME = 2**18


def check_table(table: EmbeddingTable) -> None:
    if any(type(number) is not int for number in table):
        raise refusal(f"rows, width and bits must be integers, not {tuple(table)}")
    if table.bits not in BITS:
        raise refusal(f"bits must be one of {BITS}, not {table.bits}")
    if not 0 <= table.rows * max(table.row_bytes, 1) < 2**62:
        raise refusal(f"a table cannot have {table.rows} rows")
    if not 1 <= table.width <= MAX_WIDTH:
        raise refusal(f"a table's width must be from 1 to {MAX_WIDTH}, not {table.width}")


def shape_of(table: Tensor, bits: int) -> EmbeddingTable:
    if not isinstance(table, Tensor) or not table.is_floating_point():
        kind = table.dtype if isinstance(table, Tensor) else type(table).__name__
        raise refusal(f"a table must be a float tensor, not {kind}")
    if table.is_meta or table.layout != torch.strided:
        raise refusal("a table must be a dense tensor with values")
    if table.dim() != 2:
        raise refusal(f"a table must have shape [rows, width], not {list(table.shape)}")
    shape = EmbeddingTable(table.shape[0], table.shape[1], bits)
    check_table(shape)
    return shape


def quantize_embedding_rows(table: Tensor, bits: int = 8) -> Tensor:
    """Convert a float table `[rows, width]` to uint8 rows `[rows, row_bytes]` in FBGEMM's format.

    With 8, 4 or 2 bits, a row is an fp16 scale, an fp16 bias, and then `ceil(width * bits / 8)`
    bytes of codes, low bits first. A value is `code * scale + bias`, where the bias is the row's
    minimum and the scale is its range over `2**bits - 1`. With 16 or 32 bits, a row is just its
    fp16 or fp32 values.

    Raises:
        ArgumentError: A row to quantize has a NaN or an infinity, or its scale or bias overflows
            fp16. With 16 or 32 bits, a finite value overflows that type.
    """
    shape = shape_of(table, bits)
    rows = torch.empty(shape.rows, shape.row_bytes, dtype=torch.uint8, device=table.device)
    quantize_into(rows, table, bits)
    return rows


def dequantize_embedding_rows(rows: Tensor, width: int, bits: int = 8) -> Tensor:
    """Convert uint8 rows, from `quantize_embedding_rows` or FBGEMM, to fp32 `[rows, width]`."""
    _check_rows(rows, width, bits)
    table = torch.empty(len(rows), width, dtype=torch.float32, device=rows.device)
    for piece in _pieces(len(rows), width):
        table[piece] = _decode(rows[piece], width, bits)
    return table


def fill_random_embedding_rows(
    rows: Tensor, width: int, bits: int = 8, generator: torch.Generator | None = None
) -> Tensor:
    """Fill uint8 rows with random values for tests and benchmarks, and return them.

    Random bytes would decode to NaNs and denormals. Here only the codes are uniform. Scales are
    uniform in [0.001, 0.01] for int8, [0.01, 0.1] for int4 and [0.1, 1] for int2, and biases are
    normal with mean -2 and standard deviation 2. Float rows are standard normal. `generator` is a
    CPU generator, so a seed gives the same rows on every device.
    """
    _check_rows(rows, width, bits)
    for piece in _pieces(len(rows), width):
        rows[piece] = _random_rows(len(rows[piece]), width, bits, generator)
    return rows


def quantize_into(rows: Tensor, table: Tensor, bits: int, first: int = 0) -> None:
    """Fills `rows` from the table's row `first` on."""
    table = table.detach()[first : first + len(rows)]
    for piece in _pieces(*table.shape):
        rows[piece], fits = _encode(table[piece], bits)
        if not fits.all():
            row = first + piece.start + int((~fits).nonzero()[0])
            raise refusal(
                f"row {row} cannot be stored in {bits} bits: it has a NaN, an infinity or values "
                f"too large for fp{max(bits, 16)}"
            )


def _check_rows(rows: Tensor, width: int, bits: int) -> None:
    shape = EmbeddingTable(0, width, bits)
    check_table(shape)
    if rows.dtype != torch.uint8 or rows.dim() != 2 or rows.shape[1] != shape.row_bytes:
        raise refusal(
            f"rows of {width} values in {bits} bits must be uint8 of shape "
            f"[rows, {shape.row_bytes}], not {rows.dtype} of shape {list(rows.shape)}"
        )


def _pieces(rows: int, width: int) -> Iterator[slice]:
    step = max(1, _VALUES_AT_A_TIME // width)
    return (slice(first, first + step) for first in range(0, rows, step))


def _reinterpret(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    # A fresh flat copy has the alignment and the strides that `view` demands.
    flat = matrix.clone(memory_format=torch.contiguous_format).view(-1)
    return bit_cast(flat, dtype).view(len(matrix), -1)


def _encode(values: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The encoded rows, and a mask of those that the format can represent."""
    if bits in _FLOAT_ROWS:
        stored = values.to(_FLOAT_ROWS[bits])
        return _reinterpret(stored, torch.uint8), (stored.isinf() == values.isinf()).all(1)
    values, top = values.float(), 2**bits - 1
    bias = values.amin(1, keepdim=True).half().float()
    scale = ((values.amax(1, keepdim=True) - bias) / top).half().float()
    scale = scale.masked_fill(scale == 0, 1)
    codes = (values - bias).mul_(scale.reciprocal()).round_().clamp_(0, top).byte()
    header = torch.cat([scale, bias], 1).half()
    rows = torch.cat([_reinterpret(header, torch.uint8), quantizer.pack(codes, bits)], 1)
    return rows, header.isfinite().all(1)


def _decode(rows: Tensor, width: int, bits: int) -> Tensor:
    if bits in _FLOAT_ROWS:
        return _reinterpret(rows, _FLOAT_ROWS[bits]).float()
    scale, bias = _reinterpret(rows[:, :HEADER_BYTES], torch.float16).float().split(1, 1)
    return quantizer.unpack(rows[:, HEADER_BYTES:], bits, width, False) * scale + bias


def _random_rows(count: int, width: int, bits: int, generator: torch.Generator | None) -> Tensor:
    def blank(columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(count, columns, dtype=dtype, device="cpu")

    if bits in _FLOAT_ROWS:
        values = blank(width).normal_(generator=generator)
        return _reinterpret(values.to(_FLOAT_ROWS[bits]), torch.uint8)
    scale = blank(1).uniform_(*_RANDOM_SCALES[bits], generator=generator)
    bias = blank(1).normal_(-2, 2, generator=generator)
    size = (width * bits + 7) // 8
    words = blank((size + 7) // 8, torch.int64).random_(-(2**63), None, generator=generator)
    header = _reinterpret(torch.cat([scale, bias], 1).half(), torch.uint8)
    return torch.cat([header, _reinterpret(words, torch.uint8)[:, :size]], 1)
