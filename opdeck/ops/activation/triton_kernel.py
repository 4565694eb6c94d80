"""The activations on a GPU."""
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from opdeck.op_builder import Sample
from opdeck.op_builder.gpu.launch_plans import allocate, planned
from opdeck.ops._triton import (
    as_rows,
    contiguous,
    divide_up,
    launch,
    load,
    power_of_two,
    program,
    store,
)

from .reference import KINDS

_TILE = 2048
_WIDEST_BLOCK = 512  # so that little of a row's last block is idle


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


@triton.jit(do_not_specialize=["rows"])
def activate(
    x, x_stride, bias, y, rows, width,
    KIND: tl.constexpr, GATE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """GATE is the half of a row that is activated and multiplies the other, or None."""
    blocks = (width - 1) // BLOCK + 1
    row = program() // blocks * ROWS + tl.arange(0, ROWS)[:, None]
    column = program() % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    masks = (row < rows, column < width)
    if GATE is None:
        result = _apply(_biased(x, bias, row * x_stride, column, masks[0], masks[1]), KIND)
    else:
        gates = _biased(x, bias, row * x_stride, GATE * width + column, masks[0], masks[1])
        values = _biased(x, bias, row * x_stride, (1 - GATE) * width + column, masks[0], masks[1])
        result = _apply(gates, KIND) * values
    store(y + row * width + column, result, masks[0] & masks[1])


def _activated(x: Tensor, bias: Tensor | None, kind: int, gate: int | None) -> Tensor:
    width = x.shape[-1] if gate is None else x.shape[-1] // 2
    y = allocate(x, (*x.shape[:-1], width))
    if y.numel():
        rows, block = y.numel() // width, min(power_of_two(width), _WIDEST_BLOCK)
        tiles = divide_up(rows, _TILE // block) * divide_up(width, block)
        args = (*as_rows(x), contiguous(bias), y, rows, width, kind, gate, _TILE // block, block)
        launch(activate, x.device, tiles, *args)
    return y


@planned
def gated_silu(x: Tensor) -> Tensor:
    return _activated(x, None, KINDS.index("silu"), 0)


@planned
def bias_activation(x: Tensor, bias: Tensor | None, kind: int, gated: bool) -> Tensor:
    return _activated(x, bias, kind, 1 if gated else None)


def typical_calls() -> Iterator[Sample]:
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        yield Sample("gated_silu", (torch.empty(16, 2 * 11008, dtype=dtype),), name)
        x, bias = torch.empty(16, 3072, dtype=dtype), torch.empty(3072, dtype=dtype)
        yield Sample("bias_activation", (x, bias, KINDS.index("gelu"), False), f"gelu, {name}")
