"""The gated activation on a GPU."""
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from opdeck.op_builder import Sample, allocate, planned
from opdeck.ops._triton import (
    as_rows,
    divide_up,
    launch,
    load,
    power_of_two,
    program,
    store,
)

_TILE = 2048
_WIDEST_BLOCK = 512  # so that little of a row's last block is idle


@triton.jit(do_not_specialize=["rows"])
def gate(x, x_stride, y, rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    blocks = (width - 1) // BLOCK + 1
    row = program() // blocks * ROWS + tl.arange(0, ROWS)[:, None]
    column = program() % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < width)
    gates = load(x + row * x_stride + column, mask)
    values = load(x + row * x_stride + width + column, mask)
    store(y + row * width + column, gates / (1 + tl.exp(-gates)) * values, mask)


@planned
def gated_silu(x: Tensor) -> Tensor:
    width = x.shape[-1] // 2
    y = allocate(x, (*x.shape[:-1], width))
    if y.numel():
        rows, block = y.numel() // width, min(power_of_two(width), _WIDEST_BLOCK)
        tiles = divide_up(rows, _TILE // block) * divide_up(width, block)
        launch(gate, x.device, tiles, *as_rows(x), y, rows, width, _TILE // block, block)
    return y


def typical_calls() -> Iterator[Sample]:
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        yield Sample("gated_silu", (torch.empty(16, 2 * 11008, dtype=dtype),), name)
