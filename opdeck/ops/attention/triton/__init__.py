"""Decode attention on a GPU. It reads the KV cache in place, with any strides.

Each KV head is read once for all the query heads that share it, up to 64 heads (16 at a head size
of 256). A long cache is split among programs. Shared 16-bit heads go through tensor cores.

Only plain `decode_attention` is tuned, against torch's `scaled_dot_product_attention` too. Calls
with a soft cap, sinks, an additive mask, another value size or a low-precision cache are not.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck._utils.tensors import HALF_TYPES
from opdeck.op_builder import Sample, Tuner
from opdeck.op_builder.checks import require
from opdeck.op_builder.contract.operator import Function
from opdeck.op_builder.gpu.launch_plans import allocate, call_torch, planned
from opdeck.ops._common.sampling import normal
from opdeck.ops._common.tensor_cores import has_tensor_cores
from opdeck.ops._common.triton import (
    as_rows,
    contiguous,
    divide_up,
    launch,
    power_of_two,
    processor_count,
    size_class,
    warps_for,
)
from opdeck.ops.attention import narrow, operators, stock
from opdeck.ops.attention.reference import is_capped

from . import programs

TILE = 4096  # values of the cache that a program reads at a time, by default
_JOINED = 8192  # values that one program joins
_PACKED_GROUPS = 32  # by one program
LARGEST_HEAD = 16384
LARGEST_DOT = 256  # a larger head's tiles would not fit in shared memory
_MIN_ITERATIONS = 4  # of a program's loop, below which a further split does not pay
_BATCHES, _LENGTHS = (1, 4, 16, 64), (256, 1024, 4096, 16384)
# In elements of the keys. Smaller calls are bound by the launch, and larger ones are tuned at this.
_SMALLEST_TUNED, _LARGEST_EXAMPLE = 2**16, 2**25


class Shapes(NamedTuple):
    """A class of calls. `tokens` is 0 for those that are too small to tune."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    size: int
    is_masked: bool
    batch: int
    tokens: int

    def __str__(self) -> str:
        heads = f"{self.heads} heads on {self.kv_heads} of {self.size}"
        masked = ", masked" if self.is_masked else ""
        return f"{self.dtype}, {heads}, {self.batch} x {self.tokens} tokens{masked}"


class _Tile(NamedTuple):
    heads: int
    tokens: int
    tensor_cores: bool
    warps: int
    programs_per_processor: int

    def __str__(self) -> str:
        kind = "dot" if self.tensor_cores else "lanes"
        return f"{kind} {self.heads}x{self.tokens}/{self.programs_per_processor}"


@planned
def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    if (nothing := _if_empty(query, key, value)) is not None:
        return nothing
    if value.shape == key.shape:
        attend = tuner.choose(_class_of(query, key, mask), query.device)
    else:
        attend = _untuned(query, key, value, mask)
    return attend(query, key, value, mask, scale)


@planned
def adjusted_decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    if (nothing := _if_empty(query, key, value)) is not None:
        return nothing
    return _untuned(query, key, value, mask)(query, key, value, mask, scale, softcap, sinks)


@planned
def narrow_decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    """It takes fp32's tile, since tensor cores would round the cache to the queries' dtype."""
    if (nothing := _if_empty(query, key, value)) is not None:
        return nothing
    size = max(narrow.head_size(key), narrow.head_size(value))
    shapes = Shapes(torch.float32, query.shape[1], key.shape[1], size, mask is not None, 1, 0)
    (attend,) = _configurations(shapes).values()
    return attend(query, key, value, mask, scale, softcap, sinks)


@planned
def pack_heads(x: Tensor) -> Tensor:
    size = x.shape[-1]
    y = allocate(x, (*x.shape[:-1], narrow.row_bytes(size)), torch.uint8)
    if x.numel():
        groups = divide_up(size, narrow.GROUP)
        count = x.numel() // size * groups
        args = (*as_rows(x), y, count, groups, size, _PACKED_GROUPS)
        launch(programs.pack_heads, x.device, divide_up(count, _PACKED_GROUPS), *args, num_warps=2)
    return y


def _if_empty(query: Tensor, key: Tensor, value: Tensor) -> Tensor | None:
    size = max(narrow.head_size(key), narrow.head_size(value))
    require(size <= LARGEST_HEAD, f"a head may have at most {LARGEST_HEAD} values on a GPU")
    if query.shape[1] and value.numel():
        return None
    return query.new_zeros(len(query), 1, query.shape[1] * narrow.head_size(value))


def _untuned(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Function:
    """The first tile for the wider of the keys and the values."""
    wider = value if value.shape[3] > key.shape[3] else key
    (function,) = _configurations(_class_of(query, wider, mask)._replace(tokens=0)).values()
    return function


def _class_of(query: Tensor, key: Tensor, mask: Tensor | None) -> Shapes:
    batch, kv_heads, tokens, size = key.shape
    batch = size_class(batch, _BATCHES)
    tokens = min(size_class(tokens, _LENGTHS), _LARGEST_EXAMPLE // (batch * kv_heads * size))
    if key.numel() < _SMALLEST_TUNED:
        tokens = 0
    return Shapes(key.dtype, query.shape[1], kv_heads, size, mask is not None, batch, tokens)


def _configurations(shapes: Shapes) -> dict[str, Function]:
    group_size, block = power_of_two(shapes.heads // shapes.kv_heads), block_for(shapes.size)
    heads = min(group_size, max(TILE // block, 1))
    tokens = max(TILE // block // heads, 1)
    # Many heads leave few tokens, over which more warps would only repeat each other's work.
    warps = 4 if heads > 8 else warps_for(heads * tokens * block)
    tiles = [_Tile(heads, tokens, False, warps, count) for count in (4, 16)]
    if shapes.dtype in HALF_TYPES and block <= LARGEST_DOT and has_tensor_cores():
        # Tensor cores take 16 rows at least, and over 64 x 64 scores would not fit in registers.
        dot = _Tile(min(max(heads, 16), 64), min(TILE // block, 64), True, 4, 4)
        dots = [dot, dot._replace(programs_per_processor=16)]
        if dot.heads * block < TILE:
            dots.append(dot._replace(tokens=2 * dot.tokens, programs_per_processor=2))
        # A head with a key of its own would leave 15 of those rows empty.
        tiles = [*dots, tiles[0]] if group_size > 1 else [*tiles, dot]
    if not shapes.tokens:
        return {str(tiles[0]): partial(_attend, tiles[0])}
    ours = {str(tile): partial(_attend, tile) for tile in tiles}
    return {**ours, "torch": partial(call_torch, _torch_attention)}


def _torch_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """Zeroes the masked tokens first. A static cache may hold NaN there, which we never read."""
    if mask is not None:
        key, value = (torch.where(mask.mT, cache, 0) for cache in (key, value))
    return stock.decode_attention(query, key, value, mask, scale)


def _example(shapes: Shapes, generator: torch.Generator) -> tuple[object, ...]:
    dtype, heads, kv_heads, size, is_masked, batch, tokens = shapes
    query = normal(generator, batch, heads, 1, size, dtype=dtype)
    key, value = (normal(generator, batch, kv_heads, tokens, size, dtype=dtype) for _ in range(2))
    # A static cache is half full on average.
    filled = torch.arange(tokens).repeat(batch, 1, 1, 1) <= tokens // 2
    return query, key, value, filled if is_masked else None, size**-0.5


tuner = Tuner(operators.decode_attention, _configurations, _example)


def block_for(size: int) -> int:
    return max(power_of_two(size), 32)


def _attend(
    tile: _Tile,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    device, heads, (batch, kv_heads, tokens, _) = query.device, query.shape[1], key.shape
    size, value_size = narrow.head_size(key), narrow.head_size(value)
    group_size, block, rows = heads // kv_heads, block_for(value_size), batch * heads
    tiles = batch * kv_heads * divide_up(group_size, tile.heads)
    splits = splits_for(device, tiles, tile.programs_per_processor, tokens // tile.tokens, block)
    y = allocate(query, (batch, 1, heads * value_size))
    parts = allocate_parts(query, rows, splits, value_size)
    key, value = (cache if cache.stride(3) == 1 else cache.contiguous() for cache in (key, value))
    launch(
        *(programs.attend, device, tiles * splits),
        *(query.contiguous(), key, value, key.stride()[:3], value.stride()[:3]),
        *(contiguous(mask), 0 if mask is None or len(mask) == 1 else tokens),
        *(contiguous(sinks), 0 if sinks is None else sinks.numel()),
        *(y, *parts, kv_heads, group_size, tokens, size, value_size, splits),
        *(float(scale), float(softcap) if is_capped(softcap) else None),
        *(tile.heads, tile.tokens, block_for(size), block, tile.tensor_cores),
        num_warps=tile.warps,
    )
    join_parts(y, *parts)
    return y


def splits_for(
    device: torch.device, tiles: int, per_processor: int, iterations: int, block: int
) -> int:
    """With few heads, several programs share each one's tokens, or most processors would idle."""
    wanted = processor_count(device) * per_processor // tiles
    return max(min(wanted, _JOINED // block, iterations // _MIN_ITERATIONS), 1)


def allocate_parts(like: Tensor, rows: int, splits: int, size: int) -> list[Tensor | None]:
    """Buffers for each split's weighted values, and for its greatest score and total weight."""
    return [
        allocate(like, (rows, splits, width), torch.float32) if splits > 1 else None
        for width in (size, 2)
    ]


def join_parts(y: Tensor, partials: Tensor | None, statistics: Tensor | None) -> None:
    if partials is not None:
        rows, splits, size = partials.shape
        block = block_for(size)
        most = max(_JOINED // block, 1)
        args = (y, partials, statistics, size, splits, most, block)
        launch(programs.join_splits, y.device, rows, *args, num_warps=warps_for(most * block))


def typical_calls() -> Iterator[Sample]:
    for label, heads, size, dtype, is_masked in (
        ("bf16 shared", 4, 128, torch.bfloat16, True),
        ("fp16", 1, 64, torch.float16, False),
        ("fp32 shared", 4, 64, torch.float32, True),
    ):
        query = torch.empty(1, 2 * heads, 1, size, dtype=dtype)
        cache = torch.empty(1, 2, 4096, size, dtype=dtype)
        mask = torch.ones(1, 1, 1, 4096, dtype=torch.bool) if is_masked else None
        yield Sample("decode_attention", (query, cache, cache, mask, 0.1), f"{label} {size}")
    query, cache = (torch.empty(1, n, t, 64, dtype=torch.bfloat16) for n, t in ((8, 1), (2, 4096)))
    added, sinks = query.new_empty(1, 1, 1, 4096), query.new_empty(8)
    args = (query, cache, cache[..., :32], added, 0.1, 50.0, sinks)
    yield Sample("adjusted_decode_attention", args, "bf16 shared 64, capped, with sinks")
    yield Sample("pack_heads", (cache[:, :, :1],), "bf16 64")
    packed = cache.new_empty(1, 2, 4096, narrow.row_bytes(64), dtype=torch.uint8)
    for label, asked, stored in (
        ("bf16 on 8 bits", query, packed),
        ("fp32 on bf16", query.float(), cache),
    ):
        call = (asked, stored, stored, added.bool(), 0.1, 0.0, None)
        yield Sample("narrow_decode_attention", call, f"{label}, shared 64")
