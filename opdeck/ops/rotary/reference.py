"""The rotary position embedding in plain torch."""

import torch
from torch import Tensor


def check_arguments(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int) -> None:
    if not (
        qkv.dim() == cos.dim() == 3
        and cos.shape == sin.shape
        and cos.shape[0] in (1, qkv.shape[0])
        and cos.shape[1] == qkv.shape[1]
        and cos.shape[2] % 2 == 0
        and min(heads, kv_heads) > 0
        and qkv.shape[2] == (heads + 2 * kv_heads) * cos.shape[2]
    ):
        raise RuntimeError(
            f"opdeck: qkv must be [batch, tokens, ({heads} + 2 * {kv_heads}) * size], and cos and "
            f"sin [batch or 1, tokens, size] with an even size, not {list(qkv.shape)}, "
            f"{list(cos.shape)} and {list(sin.shape)}"
        )


def split_rotary(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    check_arguments(qkv, cos, sin, heads, kv_heads)
    by_head = qkv.unflatten(2, (heads + 2 * kv_heads, cos.shape[2])).transpose(1, 2)
    query, key, value = by_head.split([heads, kv_heads, kv_heads], 1)

    def rotate(x: Tensor) -> Tensor:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        first, second = x.chunk(2, -1)
        turned = x * cos.unsqueeze(1) + torch.cat([-second, first], -1) * sin.unsqueeze(1)
        return turned.to(qkv.dtype).contiguous()

    return rotate(query), rotate(key), value.clone(memory_format=torch.contiguous_format)
