"""The operators on torch's `scaled_dot_product_attention`, which never materializes all scores."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from . import reference


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    return _one_token(_aligned(query), _aligned(key), _aligned(value), mask, None, scale)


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
    if not (query.numel() and value.numel()):
        return reference.attention(query, key, value, mask, bias, scale, causal, window, softcap)
    (batch, heads, length, _), (_, kv_heads, tokens, _) = query.shape, key.shape
    query, key, value = map(_aligned, (query, key, value))
    causal = causal and length > 1
    window = window if window < tokens else 0
    if length > 1 and heads > kv_heads:  # few fused kernels take shared heads
        key, value = (tensor.repeat_interleave(heads // kv_heads, 1) for tensor in (key, value))
    is_capped = reference.is_capped(softcap)
    is_plain = mask is None and bias is None and sinks is None and not (window or is_capped)
    if is_plain and length > 1 and (length == tokens or not causal):
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=causal, scale=scale)
        return _merge_heads(mixed)

    def attend(rows: slice) -> Tensor:
        seen, added = (t if t is None or t.shape[2] == 1 else t[:, :, rows] for t in (mask, bias))
        if causal or window:
            near = reference.causal_window_mask(length, tokens, causal, window, key.device, rows)
            seen = near[None, None] if seen is None else seen & near
        args = (query[:, :, rows], key, value, seen, added, scale)
        if is_capped or sinks is not None:  # which torch's attention lacks
            own_sinks = sinks if sinks is None or sinks.dim() == 1 else sinks[:, :, rows]
            return reference.attention(*args, False, 0, softcap, own_sinks)
        return _one_token(*args) if length == 1 else _merge_heads(_masked_attention(*args))

    step = max(reference.MAX_SCORES // (batch * heads * tokens), 1)
    parts = [attend(slice(first, first + step)) for first in range(0, length, step)]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0].contiguous()


def _aligned(heads: Tensor) -> Tensor:
    """Copies heads that are not 16-byte aligned, on which torch's fused GPU kernels fail."""
    if torch.compiler.is_compiling():  # the compiler lays them out itself
        return heads
    unit = math.gcd(16 // heads.element_size(), heads.shape[3])
    if any(step % unit for step in (heads.storage_offset(), *heads.stride()[:3])):
        return heads.clone(memory_format=torch.contiguous_format)
    return heads


def _one_token(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    scale: float,
) -> Tensor:
    """Treats the heads of a group as one head's queries, so that the KV cache is not repeated."""

    def grouped(tensor: Tensor) -> Tensor:
        if tensor.shape[1] == 1:
            return tensor
        return tensor.reshape(len(tensor), key.shape[1], -1, tensor.shape[3])

    mask, bias = (None if tensor is None else grouped(tensor) for tensor in (mask, bias))
    mixed = _masked_attention(grouped(query), key, value, mask, bias, scale)
    return mixed.reshape(len(query), 1, -1).contiguous()


def _masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    scale: float,
) -> Tensor:
    limit = mask
    if bias is not None:
        counts = ~(bias <= torch.finfo(bias.dtype).min)
        mask = counts if mask is None else mask & counts
        limit = torch.where(mask, bias, -torch.inf)
    mixed = F.scaled_dot_product_attention(query, key, value, limit, scale=scale)
    # torch's kernels differ on a query that sees no key.
    return mixed if mask is None else torch.where(mask.any(-1, keepdim=True), mixed, 0)


def _merge_heads(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2).contiguous()
