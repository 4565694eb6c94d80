"""Attention's public functions."""

from torch import Tensor

from opdeck.op_builder.contract.target import target_for
from opdeck.op_builder.selection.dispatch import has_kernel, replayable_library

from . import operators, stock

_by_torch = operators.decode_attention.guarded(stock.decode_attention)


def has_tiled_kernel() -> bool:
    """The reference holds all the scores at once, so torch's own attention is better than it."""
    overload = operators.attention.overload
    return bool(
        replayable_library(overload)
        or operators.AttentionBuilder(target_for("cpu")).kernel().library
    )


def has_decoding_kernel(device_type: str) -> bool:
    return has_kernel(operators.AttentionBuilder, "decode_attention", device_type)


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
) -> Tensor:
    """Scaled dot-product attention, as `[batch, length, heads * value's size]`.

    `query` is `[batch, heads, length, size]`; `key` and `value` are `[batch, kv_heads, tokens, *]`.
    The bool `mask` and the added `bias` are `[batch or 1, heads or 1, length or 1, tokens]`. The
    queries are the last tokens: `causal` hides each one's later keys, and `window` all earlier
    ones but so many, its own included. A query that sees no key gives zero.
    """
    scale = max(1, query.shape[-1]) ** -0.5 if scale is None else scale
    operator = operators.attention if query.is_cpu else operators.attention_on_device
    return operator(query, key, value, mask, bias, scale, causal, window or 0, softcap or 0.0)


def decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Scaled dot-product attention of one token, as `[batch, 1, heads * size]`.

    `query` is `[batch, heads, 1, size]`; `key` and `value` are `[batch, kv_heads, tokens, size]`.
    `mask` is bool `[batch or 1, 1, 1, tokens]`, true where a token counts; with none that does,
    the result is zero.
    """
    scale = max(1, query.shape[-1]) ** -0.5 if scale is None else scale
    is_ours = query.is_cpu or not key.numel() or has_decoding_kernel(query.device.type)
    return (operators.decode_attention if is_ours else _by_torch)(query, key, value, mask, scale)
