"""Attention in plain torch."""

import torch
from torch import Tensor

from .narrow import widen

MAX_SCORES = 2**26  # in memory at once, where a mask or the scores must be materialized


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    scale: float,
    causal: bool,
    window: int,
    softcap: float,
    sinks: Tensor | None = None,
) -> Tensor:
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = widen(key, wide), widen(value, wide)
    (batch, heads, length, size), (_, kv_heads, tokens, _) = query.shape, key.shape
    rows = heads // kv_heads * length
    scores = query.reshape(batch, kv_heads, rows, size).to(wide) @ key.mT * scale
    scores = scores.view(batch, heads, length, tokens)
    if is_capped(softcap):
        scores = (scores / softcap).tanh() * softcap
    masks = [] if mask is None else [mask]
    if bias is not None:
        scores = scores + bias
        masks.append(~(bias <= torch.finfo(bias.dtype).min))
    if causal or window:
        masks.append(causal_window_mask(length, tokens, causal, window, key.device, slice(None)))
    if masks:
        hidden = ~torch.stack(torch.broadcast_tensors(*masks)).all(0)
        weights = _softmax(scores.masked_fill(hidden, -torch.inf), sinks).masked_fill(hidden, 0)
    else:
        weights = _softmax(scores, sinks)
    mixed = weights.reshape(batch, kv_heads, rows, tokens) @ value
    mixed = mixed.view(batch, heads, length, value.shape[3])
    return mixed.transpose(1, 2).flatten(2).to(query.dtype)


def is_capped(softcap: float) -> bool:
    """Zero means no cap. So does an infinite or huge one, by which fp32 could not divide."""
    return 0 < softcap < 2.0**100


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return scores.softmax(-1)
    by_query = sinks if sinks.dim() == 3 else sinks[:, None]
    column = by_query.to(scores.dtype)[..., None].expand(*scores.shape[:3], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1]


def causal_window_mask(
    length: int, tokens: int, causal: bool, window: int, device: torch.device, rows: slice
) -> Tensor:
    """The bool mask for those rows of the queries. `causal` or `window` must be set."""
    own = torch.arange(tokens - length, tokens, device=device)[rows, None]
    keys = torch.arange(tokens, device=device)
    if causal and window:
        return (keys <= own) & (keys > own - window)
    return keys <= own if causal else keys > own - window


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    return attention(query, key, value, mask, None, scale, False, 0, 0.0)


def adjusted_decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    return attention(query, key, value, *as_mask_and_bias(mask), scale, False, 0, softcap, sinks)


def as_mask_and_bias(mask: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    return (mask, None) if mask is None or mask.dtype is torch.bool else (None, mask)
