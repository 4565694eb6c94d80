"""Attention for one new token, in plain torch."""

import torch
from torch import Tensor


def check_arguments(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    if not (
        query.dim() == key.dim() == 4
        and query.dtype == key.dtype == value.dtype
        and key.shape == value.shape
        and key.shape[1] > 0
        and query.shape[1] % key.shape[1] == 0
        and query.shape == (key.shape[0], query.shape[1], 1, key.shape[3])
    ):
        raise RuntimeError(
            "opdeck: query must be [batch, heads, 1, size], and key and value [batch, a divisor of "
            f"heads, tokens, size], of one dtype, not {list(query.shape)}, {list(key.shape)} and "
            f"{list(value.shape)}"
        )
    if mask is not None and (
        mask.dtype != torch.bool
        or mask.shape[1:] != (1, 1, key.shape[2])
        or mask.shape[0] not in (1, key.shape[0])
    ):
        raise RuntimeError(
            f"opdeck: mask must be bool [batch or 1, 1, 1, {key.shape[2]}], "
            f"not {mask.dtype} {list(mask.shape)}"
        )


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    check_arguments(query, key, value, mask)
    wide = torch.promote_types(query.dtype, torch.float32)
    batch, heads, _, size = query.shape
    grouped = query.reshape(batch, key.shape[1], heads // key.shape[1], size).to(wide)
    scores = grouped @ key.to(wide).mT * scale
    if mask is None:
        weights = scores.softmax(-1)
    else:
        weights = scores.masked_fill(~mask, -torch.inf).softmax(-1).masked_fill(~mask, 0)
    return (weights @ value.to(wide)).to(query.dtype).reshape(batch, 1, heads * size)
