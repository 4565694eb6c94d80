"""Attention's public functions."""

import torch
from torch import Tensor

from opdeck.op_builder.contract.target import target_for
from opdeck.op_builder.selection.dispatch import has_kernel, replayable_library

from . import operators, stock
from .reference import as_mask_and_bias

_by_torch = operators.decode_attention.guarded(stock.decode_attention)
_with_sinks_by_torch = operators.attention_with_sinks.guarded(stock.attention)

CACHE_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "int8": torch.int8}


def has_tiled_kernel() -> bool:
    """Without one, torch's attention beats the reference, which materializes all the scores."""
    overload = operators.attention.overload
    return bool(
        replayable_library(overload)
        or operators.AttentionBuilder(target_for("cpu")).kernel().library
    )


def has_decoding_kernel(device_type: str, operator: str = "decode_attention") -> bool:
    return has_kernel(operators.AttentionBuilder, operator, device_type)


def default_scale(query: Tensor) -> float:
    """`1 / sqrt(head size)`. A query of the wrong shape is left for the operator to refuse."""
    return max(1, query.shape[-1]) ** -0.5 if query.dim() else 1.0


def store_heads(heads: Tensor, dtype: torch.dtype) -> Tensor:
    """Keys or values as a cache of one of the `CACHE_TYPES` holds them."""
    return operators.pack_heads(heads) if dtype is torch.int8 else heads.to(dtype)


def narrow_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    scale: float,
    causal: bool,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """The CPU's `tiled_attention`, on keys and values from `store_heads`."""
    options = (scale, causal, 0, softcap or 0.0, sinks)
    return operators.narrow_attention(query, key, value, mask, bias, *options)


def tiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Scaled dot-product attention for any number of queries, with grouped-query heads.

    The queries are the last `length` of the `tokens`, so a prefill may follow a KV cache. A query
    whose keys are all masked gives zeros.

    The CPU kernel holds the scores of at most 144 queries on each thread, and skips keys that none
    of them attends to. A query's result is bitwise the same in any batch, with any padding, and in
    `decode_attention`. Other devices use torch's `scaled_dot_product_attention`. That has no soft
    cap and no sinks, so with those they compute the scores of a block of queries at a time.

    Args:
        query: `[batch, heads, length, size]`.
        key: `[batch, kv_heads, tokens, size]`, where `kv_heads` divides `heads`.
        value: `[batch, kv_heads, tokens, value_size]`.
        mask: Bool `[batch or 1, heads or 1, length or 1, tokens]`, true for the keys to attend to.
        bias: Added to the scores. It is shaped like `mask`, in the query's dtype.
        scale: Multiplies the scores. The default is `size ** -0.5`.
        causal: Mask each query's later keys.
        window: Mask each query's earlier keys, except the latest `window`, its own included.
        softcap: Turn each score into `softcap * tanh(score / softcap)`. Zero or infinity means
            no cap.
        sinks: Attention sinks, as in gpt-oss: one more score, whose weight goes to no value.
            `[heads]` or `[batch, heads, length]`, in fp32 or the query's dtype.

    Returns:
        `[batch, length, heads * value_size]`.
    """
    scale = default_scale(query) if scale is None else scale
    args = (query, key, value, mask, bias, scale, causal, window or 0, softcap or 0.0)
    if sinks is None:
        return (operators.attention if query.is_cpu else operators.attention_on_device)(*args)
    return (operators.attention_with_sinks if query.is_cpu else _with_sinks_by_torch)(*args, sinks)


def decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    *,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Scaled dot-product attention for one new token, which reads the KV cache in place.

    The other arguments are as for `tiled_attention`. On a GPU, a head has at most 16,384 values.

    Args:
        query: `[batch, heads, 1, size]`.
        key: `[batch, kv_heads, tokens, size]`.
        value: `[batch, kv_heads, tokens, value_size]`.
        mask: `[batch or 1, 1, 1, tokens]`. A bool mask is true for the keys to attend to. One in
            the query's dtype is added to the scores.

    Returns:
        `[batch, 1, heads * value_size]`, with zeros for a sequence whose keys are all masked.
    """
    scale = default_scale(query) if scale is None else scale
    if softcap or sinks is not None or (mask is not None and mask.dtype is query.dtype):
        args = (query, key, value, mask, scale, softcap or 0.0, sinks)
        if not query.is_cpu and has_decoding_kernel(query.device.type, "adjusted_decode_attention"):
            return operators.adjusted_decode_attention(*args)
        operators.adjusted_decode_attention.check(*args)
        limits = as_mask_and_bias(mask)
        return tiled_attention(*args[:3], *limits, scale=scale, softcap=softcap, sinks=sinks)
    is_ours = query.is_cpu or not key.numel() or has_decoding_kernel(query.device.type)
    return (operators.decode_attention if is_ours else _by_torch)(query, key, value, mask, scale)
