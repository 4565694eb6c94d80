"""Paged attention on a GPU. Launches depend on shapes alone, so a CUDA graph can hold them.

One program serves decoding and prefill, and is not tuned. fp32 and a low-precision cache use no
tensor cores. Checking the indices adds two small launches.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck._utils.tensors import HALF_TYPES
from opdeck._utils.torch_internals import assert_async
from opdeck.op_builder import Sample
from opdeck.op_builder.checks import require
from opdeck.op_builder.gpu.launch_plans import allocate, call_torch, planned
from opdeck.ops._common.tensor_cores import has_tensor_cores
from opdeck.ops._common.triton import divide_up, launch, power_of_two, warps_for
from opdeck.ops.attention import narrow
from opdeck.ops.attention import triton as unpaged
from opdeck.ops.attention.reference import is_capped

from . import programs

_PROGRAMS_PER_PROCESSOR = 8  # enough to keep the processors busy when sequences differ in length
_WRITTEN_HEADS, _WRITTEN_BLOCK = 8, 128  # by one program, at a time


class _Tile(NamedTuple):
    steps: int
    heads: int
    tokens: int
    has_dots: bool
    warps: int


@planned
def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    starts: Tensor,
    ends: Tensor,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    (batch, heads, length, size), (pages, kv_heads, page_size, _) = query.shape, keys.shape
    value_size, group_size, columns = narrow.head_size(values), heads // kv_heads, table.shape[1]
    is_small = max(size, value_size) <= unpaged.LARGEST_HEAD
    require(is_small, f"a head may have at most {unpaged.LARGEST_HEAD} values on a GPU")
    y = allocate(query, (batch, length, heads * value_size))
    if not y.numel():
        return y
    block, width = unpaged.block_for(size), unpaged.block_for(value_size)
    is_half = keys.dtype is query.dtype and query.dtype in HALF_TYPES
    tile = _tile_for(length, group_size, max(block, width), is_half)
    tiles = divide_up(length, tile.steps) * divide_up(group_size, tile.heads)
    count, iterations = batch * kv_heads * tiles, columns * page_size // tile.tokens
    per_processor = _PROGRAMS_PER_PROCESSOR if tile.steps == 1 else 2
    splits = unpaged.splits_for(query.device, count, per_processor, iterations, width)
    parts = unpaged.allocate_parts(query, batch * length * heads, splits, value_size)
    keys, values = (part if part.stride(3) == 1 else part.contiguous() for part in (keys, values))
    sink_strides = None
    if sinks is not None:
        sink_strides = sinks.stride() if sinks.dim() == 3 else (0, sinks.stride(0), 0)
    in_range = call_torch(_new_flag, query)
    launch(
        *(programs.attend, query.device, count * splits),
        *_with_strides(query, keys, values, table, starts, ends),
        *(sinks, sink_strides, y, *parts, in_range),
        *(pages, columns, kv_heads, group_size, length, size, value_size, tiles, splits),
        *(float(scale), float(softcap) if is_capped(softcap) else None),
        *(tile.steps, tile.heads, tile.tokens, block, width, page_size, tile.has_dots),
        num_warps=tile.warps,
        num_stages=2,
    )
    unpaged.join_parts(y, *parts)
    call_torch(
        assert_async, in_range, "opdeck: an index is out of range for the table or its pages"
    )
    return y


@planned
def write_pages_(
    keys: Tensor, values: Tensor, new_keys: Tensor, new_values: Tensor, slots: Tensor
) -> None:
    pages, heads, page_size, width = keys.shape
    if not (count := slots.numel() * heads):
        return
    in_range = call_torch(_new_flag, keys)
    launch(
        *(programs.write, keys.device, divide_up(count, _WRITTEN_HEADS)),
        *_with_strides(keys, values, new_keys, new_values, slots),
        *(in_range, pages, heads, slots.shape[1], count, width, values.shape[3]),
        *(_WRITTEN_HEADS, _WRITTEN_BLOCK, page_size),
    )
    message = f"opdeck: an index is out of range for {pages * page_size} slots"
    call_torch(assert_async, in_range, message)


def _new_flag(like: Tensor) -> Tensor:
    return like.new_ones((), dtype=torch.int32)


def _with_strides(*tensors: Tensor) -> list[object]:
    return [part for tensor in tensors for part in (tensor, tensor.stride())]


def _tile_for(length: int, group_size: int, block: int, is_half: bool) -> _Tile:
    """`tl.dot` takes at least 16 rows. In fp32, that pays only in a prefill."""
    heads = min(power_of_two(group_size), max(unpaged.TILE // block, 1))
    on_tensor_cores = is_half and has_tensor_cores()
    if block > unpaged.LARGEST_DOT or not (length > 1 or (on_tensor_cores and group_size > 1)):
        tokens = max(unpaged.TILE // block // heads, 1)
        return _Tile(1, heads, tokens, False, 4 if heads > 8 else warps_for(heads * tokens * block))
    tokens = min(unpaged.TILE // block, 64)
    if length == 1:
        return _Tile(1, min(max(heads, 16), 64), tokens, True, 4)
    side = tokens if on_tensor_cores else 16  # more rows than tokens would not fit in registers
    heads = min(heads, side)
    return _Tile(side // heads, heads, side, True, 4)


def typical_calls() -> Iterator[Sample]:
    table = torch.zeros(1, 2048, dtype=torch.int64)
    for dtype, stored, size in (
        (torch.bfloat16, torch.bfloat16, 128),
        (torch.float32, torch.float32, 64),
        (torch.bfloat16, torch.uint8, 64),
    ):
        width = narrow.row_bytes(size) if stored is torch.uint8 else size
        pages = torch.empty(4, 2, 64, width, dtype=stored)
        for length in (1, 256):
            query, ends = torch.empty(1, 8, length, size, dtype=dtype), table[:, :length]
            args = (query, pages, pages, table, ends, ends, 0.1, 0.0, None)
            yield Sample("paged_attention", args, f"{length} x {size} {dtype} on {stored}")
        new = pages[:1, :, :1]
        yield Sample("write_pages_", (pages, pages, new, new, table[:, :1]), f"{size} {stored}")
