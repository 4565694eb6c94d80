"""Attention for one new token, in plain torch."""

import torch
from torch import Tensor


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    wide = torch.promote_types(query.dtype, torch.float32)
    batch, heads, _, size = query.shape
    grouped = query.reshape(batch, key.shape[1], heads // key.shape[1], size).to(wide)
    scores = grouped @ key.to(wide).mT * scale
    if mask is None:
        weights = scores.softmax(-1)
    else:
        weights = scores.masked_fill(~mask, -torch.inf).softmax(-1).masked_fill(~mask, 0)
    return (weights @ value.to(wide)).to(query.dtype).reshape(batch, 1, heads * size)
