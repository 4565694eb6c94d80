"""Dispatches an attention call to the kernel that supports its device and arguments."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.graphs.low_precision_kv import as_plain, as_stored
from opdeck.ops.attention import decode_attention, operators, tiled_attention
from opdeck.ops.attention.functions import has_decoding_kernel, has_tiled_kernel, narrow_attention

from .batching.paged_kv import PagedKV


def attend_on_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    bias: Tensor | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor | None:
    """Attention as `[batch, length, heads * size]`, or None if no kernel takes these arguments."""
    dtype, length, tokens = query.dtype, query.shape[2], key.shape[2]
    if not (
        type(query) is Tensor
        and dtype in FLOAT_TYPES
        and key.dtype is value.dtype is dtype
        and len(query) == len(key)
        and key.shape[:3] == value.shape[:3]
        and (mask is None or _covers(mask, tokens, (torch.bool, dtype)))
        and (bias is None or _covers(bias, tokens, (dtype,)))
        and (sinks is None or _are_sinks(sinks, query))
    ):
        return None
    scale = max(1, query.shape[3]) ** -0.5 if scale is None else scale
    if type(key) is PagedKV:
        if bias is not None:
            return None
        return key.attend(query, value, mask, causal, scale, cap, sinks)
    if not query.is_cpu:
        return None if bias is not None else _one_token(query, key, value, mask, scale, cap, sinks)
    if not has_tiled_kernel():
        return None
    stored = as_stored(key, value)
    key, value = stored or (as_plain(key), as_plain(value))
    causal = causal and mask is None and length > 1
    if causal and tokens != length:  # a prefill in a static cache, whose tail is empty
        key, value = key[:, :, :length], value[:, :, :length]
        bias = bias if bias is None else bias[..., :length]
    if mask is not None and mask.dtype is dtype:
        bias = mask if bias is None else mask + bias
        mask = None
    function = narrow_attention if stored else tiled_attention
    attention = partial(function, scale=scale, causal=causal, softcap=cap, sinks=sinks)
    if length == 1 and len(key) > 1 and key.stride(0) == value.stride(0) == 0 and sinks is None:
        # Beams that share their keys are treated as one sequence of queries, so the keys are read
        # once.
        mask, bias = (None if t is None else t.transpose(0, 2) for t in (mask, bias))
        return attention(query.transpose(0, 2), key[:1], value[:1], mask, bias).transpose(0, 1)
    return attention(query, key, value, mask, bias)


def _one_token(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor | None:
    if query.shape[2] != 1 or query.is_meta or (mask is not None and mask.shape[1:3] != (1, 1)):
        return None
    stored = as_stored(key, value)
    if stored and has_decoding_kernel(query.device.type, "narrow_decode_attention"):
        return operators.narrow_decode_attention(query, *stored, mask, scale, cap or 0.0, sinks)
    key, value = as_plain(key), as_plain(value)
    is_plain = not cap and sinks is None and (mask is None or mask.dtype is torch.bool)
    operator = "decode_attention" if is_plain else "adjusted_decode_attention"
    if has_decoding_kernel(query.device.type, operator):
        return decode_attention(query, key, value, mask, scale, softcap=cap, sinks=sinks)
    batch, heads, _, size = query.shape
    if heads == key.shape[1] or not is_plain:
        return None
    # Query heads that share a key head are treated as one sequence, so the KV cache is not
    # repeated.
    run = query.reshape(batch, key.shape[1], -1, size)
    return F.scaled_dot_product_attention(run, key, value, mask, scale=scale).reshape(batch, 1, -1)


def _are_sinks(sinks: Tensor, query: Tensor) -> bool:
    is_plain = type(sinks) in (Tensor, nn.Parameter) and sinks.device == query.device
    fits = sinks.shape in (query.shape[1:2], query.shape[:3])
    return is_plain and fits and sinks.dtype in (query.dtype, torch.float32)


def _covers(tensor: object, tokens: int, dtypes: tuple[torch.dtype, ...]) -> bool:
    return type(tensor) is Tensor and tensor.shape[3:] == (tokens,) and tensor.dtype in dtypes
