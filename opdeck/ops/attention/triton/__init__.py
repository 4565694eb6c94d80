"""Attention for one new token on a GPU. It reads the cache where it lies, with any strides."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck.op_builder import Sample
from opdeck.op_builder.checks import require
from opdeck.op_builder.gpu.launch_plans import allocate, planned
from opdeck.ops._common.triton import contiguous, launch, power_of_two, processor_count, warps_for

from . import programs

_TILE = 4096
_LARGEST_HEAD = 16384
_PROGRAMS_A_PROCESSOR = 4
_FEWEST_TURNS = 4  # of its loop, that make a further program and the join worth their cost


@planned
def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    device = query.device
    heads, (batch, kv_heads, tokens, size) = query.shape[1], key.shape
    require(size <= _LARGEST_HEAD, f"a head may have at most {_LARGEST_HEAD} values on a GPU")
    if query.numel() == 0 or tokens == 0:
        return query.new_zeros(batch, 1, heads * size)

    block, rows = max(power_of_two(size), 32), batch * heads
    lanes = max(_TILE // block, 1)
    # With few heads, several programs share each one's tokens, or most processors would idle.
    wanted = processor_count(device) * _PROGRAMS_A_PROCESSOR // rows
    splits = max(min(wanted, lanes, tokens // (_FEWEST_TURNS * lanes)), 1)
    y = allocate(query, (batch, 1, heads * size))
    parts = [
        allocate(query, (rows, splits, width), torch.float32) if splits > 1 else None
        for width in (size, 2)
    ]
    key, value = (cache if cache.stride(3) == 1 else cache.contiguous() for cache in (key, value))
    inputs = (query.contiguous(), key, value, key.stride()[:3], value.stride()[:3])
    masks = (contiguous(mask), 0 if mask is None or len(mask) == 1 else tokens)
    sizes = (heads, heads // kv_heads, tokens, size, splits, float(scale), lanes, block)
    warps = warps_for(lanes * block)
    launch(
        programs.attend, device, rows * splits, *inputs, *masks, y, *parts, *sizes, num_warps=warps
    )
    if splits > 1:
        args = (y, *parts, size, splits, lanes, block)
        launch(programs.join_splits, device, rows, *args, num_warps=warps)
    return y


def typical_calls() -> Iterator[Sample]:
    for label, batch, size, dtype in (("bf16", 1, 128, torch.bfloat16), ("fp32", 8, 64, None)):
        query, cache = (torch.empty(batch, 2, tokens, size, dtype=dtype) for tokens in (1, 4096))
        mask = None if batch == 1 else torch.ones(batch, 1, 1, 4096, dtype=torch.bool)
        yield Sample("decode_attention", (query, cache, cache, mask, 0.1), f"{label} {size}")
