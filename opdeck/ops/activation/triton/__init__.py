"""The activations on a GPU."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck.op_builder import Sample
from opdeck.op_builder.gpu.launch_plans import allocate, planned
from opdeck.ops._common.triton import (
    as_rows,
    contiguous,
    divide_up,
    launch,
    power_of_two,
)
from opdeck.ops.activation.reference import KINDS

from . import programs

_TILE = 2048
_WIDEST_BLOCK = 512  # so that little of a row's last block is idle


def _tiling(y: Tensor) -> tuple[int, tuple[int, int, int, int]]:
    """The number of programs, and then the result's rows and width and a tile's."""
    width = y.shape[-1]
    rows, block = y.numel() // width, min(power_of_two(width), _WIDEST_BLOCK)
    tiles = divide_up(rows, _TILE // block) * divide_up(width, block)
    return tiles, (rows, width, _TILE // block, block)


def _activated(x: Tensor, bias: Tensor | None, kind: int, gate: int | None) -> Tensor:
    width = x.shape[-1] if gate is None else x.shape[-1] // 2
    y = allocate(x, (*x.shape[:-1], width))
    if y.numel():
        tiles, sizes = _tiling(y)
        args = (*as_rows(x), contiguous(bias), y, *sizes, kind, gate)
        launch(programs.activate, x.device, tiles, *args)
    return y


@planned
def gated_activation(gate: Tensor, value: Tensor, kind: int) -> Tensor:
    y = allocate(gate, gate.shape)
    if y.numel():
        tiles, sizes = _tiling(y)
        launch(programs.gate, y.device, tiles, *as_rows(gate), *as_rows(value), y, *sizes, kind)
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
        yield Sample("gated_activation", (*x.chunk(2, 1), KINDS.index("silu")), f"silu, {name}")
