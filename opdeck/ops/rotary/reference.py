"""The rotary position embedding in plain torch."""

import torch
from torch import Tensor


def split_rotary(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    by_head = qkv.unflatten(2, (heads + 2 * kv_heads, cos.shape[2])).transpose(1, 2)
    query, key, value = by_head.split([heads, kv_heads, kv_heads], 1)

    def rotate(x: Tensor) -> Tensor:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        first, second = x.chunk(2, -1)
        turned = x * cos.unsqueeze(1) + torch.cat([-second, first], -1) * sin.unsqueeze(1)
        return turned.to(qkv.dtype)

    return rotate(query), rotate(key), value.clone(memory_format=torch.contiguous_format)
