"""Softmax, RoPE and cached attention of DeepSpeed's `transformer_inference` extension."""

import torch
from torch import Tensor

from opdeck.ops.attention import tiled_attention
from opdeck.ops.rotary import split_rotary

from . import kv_cache

__all__ = ["apply_rotary_pos_emb"]
SUFFIXED = ("softmax", "softmax_context")


def softmax(
    scores: Tensor,
    mask: Tensor | None,
    alibi: Tensor | None,
    triangular: bool,
    recompute: bool,
    local: bool,
    window: int,
    async_op: bool,
    layer_scale: float,
    head_offset: int,
    mp_size: int,
) -> Tensor:
    """`scores` is `[batch, heads, queries, keys]`. A 1-D mask or bias means that there is none."""
    wide, (length, tokens) = scores.float() * layer_scale, scores.shape[-2:]
    if alibi is not None and alibi.dim() > 1:
        all_heads = alibi.reshape(len(scores), -1, *alibi.shape[-2:])
        # DeepSpeed counts the offset over every rank, those of other replicas too.
        wide += all_heads.narrow(1, head_offset % all_heads.shape[1], scores.shape[1])
    if mask is not None and mask.dim() > 1:
        wide += _as_bias(mask, tokens)
    positions = torch.arange(tokens, device=scores.device)
    if triangular or local:
        # As in DeepSpeed, one query is the latest token, and several are the first ones.
        distances = (positions[-1:] if length == 1 else positions[:length])[:, None] - positions
        wide.masked_fill_((distances < 0) & triangular | (distances >= window) & local, -torch.inf)
    return wide.softmax(-1).to(scores.dtype)


def softmax_context(
    qkv: Tensor,
    mask: Tensor,
    rotary_dim: int,
    rotate_half: bool,
    rotate_every_two: bool,
    heads: int,
    kv_heads: int,
    norm_factor: float,
    triangular: bool,
    local: bool,
    window: int,
    no_masking: bool,
    layer_id: int,
    layers: int,
    alibi: Tensor,
    rope_theta: float,
    is_prompt: bool = True,
    token_idx: Tensor | None = None,
    position_ids: Tensor | None = None,
) -> list[Tensor]:
    """The attention's result, and the layer's keys and values so far."""
    if token_idx is not None:
        raise ValueError("token_idx, which asks for a KV cache of fixed length, is not supported")
    (batch, length, width), kv_heads = qkv.shape, kv_heads if kv_heads > 0 else heads
    size, has_mask = width // (heads + 2 * kv_heads), mask.dim() > 1
    cache = kv_cache.of_layer(layer_id)
    if not triangular or not cache.is_continued_by(length, mask.shape[-1] if has_mask else None):
        cache.clear()
    if position_ids is None:
        position_ids = torch.arange(cache.tokens, cache.tokens + length, device=qkv.device)[None]

    if rotate_half and rotary_dim == size:
        angles = _angles(position_ids, size, rope_theta).repeat(1, 1, 2)
        cos, sin = angles.cos().to(qkv.dtype), angles.sin().to(qkv.dtype)
        query, key, value = split_rotary(qkv, cos, sin, heads, kv_heads)
    else:
        by_head = qkv.unflatten(2, (-1, size)).transpose(1, 2)
        query, key, value = by_head.split([heads, kv_heads, kv_heads], 1)
        if rotary_dim > 0 and (rotate_half or rotate_every_two):
            angles = _angles(position_ids, rotary_dim, rope_theta)[:, None]
            query, key = (_rotated(x, angles, rotate_half) for x in (query, key))

    tokens = cache.tokens + length
    bias = _as_bias(mask, tokens) if has_mask else None
    if alibi.dim() > 1:
        slopes = alibi.reshape(batch, heads, -1, alibi.shape[-1])[..., :tokens]
        bias = slopes if bias is None else bias + slopes
    if triangular:
        key, value = cache.extended(key, value)
    bias = bias if bias is None else bias.clamp(min=torch.finfo(qkv.dtype).min).to(qkv.dtype)
    scale, limit = norm_factor**2, window if local else None
    out = tiled_attention(
        query, key, value, None, bias, causal=triangular, scale=scale, window=limit
    )
    return [out, key, value]


def apply_rotary_pos_emb(
    query: Tensor, key: Tensor, size: int, offset: int, heads: int, rotate_half: bool, theta: float
) -> list[Tensor]:
    """The tensors are `[batch, tokens, heads * head size]`, and start at position `offset`."""
    positions = torch.arange(offset, offset + query.shape[1], device=query.device)
    angles = _angles(positions, size, theta)[:, None]
    by_head = (x.unflatten(2, (-1, query.shape[2] // heads)) for x in (query, key))
    return [_rotated(x, angles, rotate_half).flatten(2) for x in by_head]


def _angles(positions: Tensor, size: int, theta: float) -> Tensor:
    shares = torch.arange(0, size, 2, device=positions.device, dtype=torch.float32) / size
    return positions[..., None] * (1 / theta**shares)


def _rotated(x: Tensor, angles: Tensor, by_halves: bool) -> Tensor:
    size = 2 * angles.shape[-1]
    pairs, dim = ((2, -1), -2) if by_halves else ((-1, 2), -1)
    a, b = x[..., :size].unflatten(-1, pairs).unbind(dim)
    cos, sin = angles.cos(), angles.sin()
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], dim).flatten(-2)
    return torch.cat([rotated.to(x.dtype), x[..., size:]], -1)


def _as_bias(mask: Tensor, tokens: int) -> Tensor:
    if mask.shape[-1] < tokens:
        raise ValueError(f"the mask covers {mask.shape[-1]} tokens, and there are {tokens}")
    mask = mask.reshape(len(mask), *[1] * (4 - mask.dim()), *mask.shape[1:])[..., :tokens]
    return torch.where(mask, 0.0, -torch.inf) if mask.dtype is torch.bool else mask
