"""The rotary position embedding in plain torch."""

import torch
from torch import Tensor

from opdeck._utils.bits import force_rounding


def split_rotary(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    by_head = qkv.unflatten(2, (heads + 2 * kv_heads, cos.shape[2])).transpose(1, 2)
    query, key, value = by_head.split([heads, kv_heads, kv_heads], 1)
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    value = value.clone(memory_format=torch.contiguous_format)
    return rotate(query, cos, sin), rotate(key, cos, sin), value


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    half = x.shape[-1] // 2
    rotated = torch.cat([-wide[..., half:], wide[..., :half]], -1)
    return (wide * cos + rotated * sin).to(x.dtype)


def rotate_pairs(
    x: Tensor, cos: Tensor, sin: Tensor, width: int, reads_neighbours: bool, writes_neighbours: bool
) -> Tensor:
    def pair(values: Tensor, are_neighbours: bool) -> tuple[Tensor, Tensor]:
        if values.shape[3] < width:
            return values, values
        if are_neighbours:
            return values[..., 0:width:2], values[..., 1:width:2]
        return values[..., : width // 2], values[..., width // 2 : width]

    first, second = pair(x, reads_neighbours)
    cosines, sines = pair(cos, writes_neighbours), pair(sin, writes_neighbours)
    rotated = [
        force_rounding(first * cosines[0]) - force_rounding(second * sines[0]),
        force_rounding(second * cosines[1]) + force_rounding(first * sines[1]),
    ]
    joined = torch.stack(rotated, 4 if writes_neighbours else 3).flatten(3)
    return torch.cat([joined, x[..., width:]], 3)
