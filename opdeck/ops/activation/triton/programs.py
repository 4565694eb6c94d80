"""The programs of every activation."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import (
    load,
    narrow,
    program,
    store,
    widen,
)


@triton.jit
def _apply(x, KIND: tl.constexpr):
    if KIND == 1:
        return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif KIND == 2:
        return 0.5 * x * (1 + tl.erf(x * 0.707106781))
    elif KIND == 3:
        return x / (1 + tl.exp(-x * (1.59576912 + 0.0713548163 * x * x)))
    elif KIND == 4:
        return x / (1 + tl.exp(-x))
    else:
        return x


@triton.jit
def _biased(x, bias, row_start, column, rows_mask, columns_mask):
    values = load(x + row_start + column, rows_mask & columns_mask)
    if bias is not None:
        values += load(bias + column, columns_mask)
    return values


@triton.jit
def _tile(width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    blocks = (width - 1) // BLOCK + 1
    row = program() // blocks * ROWS + tl.arange(0, ROWS)[:, None]
    return row, program() % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit(do_not_specialize=["rows"])
def gate(
    gates, gate_stride, values, value_stride, y, rows, width,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, KIND: tl.constexpr,
):  # fmt: skip
    row, column = _tile(width, ROWS, BLOCK)
    mask = (row < rows) & (column < width)
    activated = _apply(load(gates + row * gate_stride + column, mask), KIND)
    rounded = widen(narrow(activated, y.dtype.element_ty))
    store(
        y + row * width + column, rounded * load(values + row * value_stride + column, mask), mask
    )


@triton.jit(do_not_specialize=["rows"])
def activate(
    x, x_stride, bias, y, rows, width,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, KIND: tl.constexpr, GATE: tl.constexpr,
):  # fmt: skip
    """GATE is the half of a row that is activated and multiplies the other, or None."""
    row, column = _tile(width, ROWS, BLOCK)
    masks = (row < rows, column < width)
    if GATE is None:
        result = _apply(_biased(x, bias, row * x_stride, column, masks[0], masks[1]), KIND)
    else:
        gates = _biased(x, bias, row * x_stride, GATE * width + column, masks[0], masks[1])
        values = _biased(x, bias, row * x_stride, (1 - GATE) * width + column, masks[0], masks[1])
        result = _apply(gates, KIND) * values
    store(y + row * width + column, result, masks[0] & masks[1])
