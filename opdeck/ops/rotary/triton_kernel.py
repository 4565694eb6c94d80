"""The rotary position embedding on a GPU: query, key and value in one launch."""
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
    divide_up,
    launch,
    load,
    power_of_two,
    program,
    store,
    warps_for,
)

_TILE = 1024  # pairs of values


@triton.jit
def _move(x, y, cos, sin, heads, tile, sizes, HEADS: tl.constexpr, BLOCK: tl.constexpr):
    """HEADS of the `heads` vectors that each token has at `x`; rotated unless `cos` is None."""
    x_stride, table_stride, rows, tokens, half = sizes
    each = tile * HEADS + tl.arange(0, HEADS)[:, None]
    row = each // heads
    head = each % heads
    sequence = row // tokens
    token = row % tokens
    source = row * x_stride + head * 2 * half
    target = ((sequence * heads + head) * tokens + token) * 2 * half
    angles = sequence * table_stride + token * 2 * half
    for start in range(0, half, BLOCK):
        i = start + tl.arange(0, BLOCK)[None, :]
        j = i + half
        mask = (row < rows) & (i < half)
        a = load(x + source + i, mask)
        b = load(x + source + j, mask)
        if cos is not None:
            turned = a * load(cos + angles + i, mask) - b * load(sin + angles + i, mask)
            b = b * load(cos + angles + j, mask) + a * load(sin + angles + j, mask)
            a = turned
        store(y + target + i, a, mask)
        store(y + target + j, b, mask)


@triton.jit(do_not_specialize=["rows", "tokens", "query_tiles", "key_tiles"])
def split(
    x,
    x_stride,
    cos,
    sin,
    table_stride,
    query,
    key,
    value,
    rows,
    tokens,
    heads,
    kv_heads,
    half,
    query_tiles,
    key_tiles,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    sizes = (x_stride, table_stride, rows, tokens, half)
    size = tl.cast(half, tl.int64) * 2
    tile = program() - query_tiles
    if tile < 0:
        _move(x, query, cos, sin, heads, program(), sizes, HEADS, BLOCK)
    elif tile < key_tiles:
        _move(x + heads * size, key, cos, sin, kv_heads, tile, sizes, HEADS, BLOCK)
    else:
        values = x + (heads + kv_heads) * size
        _move(values, value, None, None, kv_heads, tile - key_tiles, sizes, HEADS, BLOCK)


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
            *(split, qkv.device, tiles[0] + 2 * tiles[1], *as_rows(qkv)),
            *(cos.contiguous(), sin.contiguous(), 0 if tables == 1 else tokens * size, *outputs),
            *(batch * tokens, tokens, heads, kv_heads, size // 2, *tiles, _TILE // block, block),
            num_warps=warps_for(_TILE),
        )
    return outputs


def typical_calls() -> Iterator[Sample]:
    for name, dtype, size in (("fp32", torch.float32, 64), ("bf16", torch.bfloat16, 128)):
        qkv, angles = torch.empty(2, 16, 48 * size, dtype=dtype), torch.empty(1, 16, size).to(dtype)
        yield Sample("split_rotary", (qkv, angles, angles, 32, 8), f"{name} {size}")
