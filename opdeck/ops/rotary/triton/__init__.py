"""The rotary position embedding on a GPU: query, key and value in one launch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck.op_builder import Sample
from opdeck.op_builder.gpu.launch_plans import allocate, planned
from opdeck.ops._common.triton import (
    as_rows,
    divide_up,
    launch,
    power_of_two,
    warps_for,
)

from . import programs

_TILE = 1024  # pairs of values


@planned
def split_rotary(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int
) -> tuple[Tensor, ...]:
    batch, (tables, tokens, size) = len(qkv), cos.shape
    outputs = tuple(allocate(qkv, (batch, n, tokens, size)) for n in (heads, kv_heads, kv_heads))
    if qkv.numel():
        block = min(power_of_two(size // 2), _TILE)
        tiles = [divide_up(batch * tokens * n, _TILE // block) for n in (heads, kv_heads)]
        launch(
            *(programs.split, qkv.device, tiles[0] + 2 * tiles[1], *as_rows(qkv)),
            *(cos.contiguous(), sin.contiguous(), 0 if tables == 1 else tokens * size, *outputs),
            *(batch * tokens, tokens, heads, kv_heads, size // 2, *tiles, _TILE // block, block),
            num_warps=warps_for(_TILE),
        )
    return outputs


@planned
def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    y = allocate(x, x.shape)
    if x.numel():
        cos, sin, size = cos.contiguous(), sin.contiguous(), x.shape[3]
        steps = [0 if cos.shape[dim] == 1 else cos.stride(dim) for dim in range(3)]
        rows, block = x.numel() // size, min(power_of_two(size // 2), _TILE)
        launch(
            *(programs.rotate, x.device, divide_up(rows, _TILE // block), *as_rows(x), cos, sin),
            *(*steps, y, rows, x.shape[1], x.shape[2], size // 2, _TILE // block, block),
            num_warps=warps_for(_TILE),
        )
    return y


@planned
def rotate_pairs(
    x: Tensor, cos: Tensor, sin: Tensor, width: int, reads_neighbours: bool, writes_neighbours: bool
) -> Tensor:
    y = allocate(x, x.shape)
    if x.numel():
        rows, block = x.numel() // x.shape[3], min(power_of_two(width // 2), _TILE)
        launch(
            *(programs.rotate_pairs, x.device, divide_up(rows, _TILE // block)),
            *(x, *x.stride(), cos, *cos.stride(), sin, *sin.stride(), y, rows, *x.shape[1:]),
            *(width // 2, reads_neighbours, writes_neighbours, cos.shape[3] < width),
            *(_TILE // block, block),
            num_warps=warps_for(_TILE),
            enable_fp_fusion=False,  # each product is rounded
        )
    return y


def typical_calls() -> Iterator[Sample]:
    for name, dtype, size in (("fp32", torch.float32, 64), ("bf16", torch.bfloat16, 128)):
        qkv, angles = torch.empty(2, 16, 48 * size, dtype=dtype), torch.empty(1, 16, size).to(dtype)
        yield Sample("split_rotary", (qkv, angles, angles, 32, 8), f"{name} {size}")
        heads, angles = torch.empty(2, 16, 32, size, dtype=dtype), angles.unsqueeze(2)
        yield Sample("rotate", (heads, angles, angles), f"{name} {size}")
        table = angles.expand_as(heads)
        yield Sample("rotate_pairs", (heads, table, table, size, False, False), f"{name} {size}")
