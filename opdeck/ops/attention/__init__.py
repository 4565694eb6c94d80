"""Attention for one new token over a cache of keys and values."""

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import Output, check_dtype, check_floats, check_shape, require

from . import reference

__all__ = ["AttentionBuilder", "decode_attention"]


def _joined_heads(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, _: float
) -> Output:
    check_floats(query, "query")
    check_dtype(key, query.dtype, "key")
    check_dtype(value, query.dtype, "value")
    shapes = (query.shape, " and ", key.shape)
    require(query.dim() == key.dim() == 4, "query and key must have four dimensions, not ", *shapes)
    heads, (batch, kv_heads, tokens, size) = query.shape[1], key.shape
    divides = kv_heads > 0 and heads % kv_heads == 0
    require(divides, "key's ", kv_heads, " heads must divide query's ", heads)
    check_shape(query, (batch, heads, 1, size), "query")
    check_shape(value, key.shape, "value")
    check_dtype(mask, torch.bool, "mask")
    is_shared = mask is not None and mask.shape[:1] == (1,)
    check_shape(mask, (1 if is_shared else batch, 1, 1, tokens), "mask")
    return Output((batch, 1, heads * size), query.dtype)


_decode_attention = Operator(
    "decode_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float scale) -> Tensor",
    outputs=_joined_heads,
    reference=reference.decode_attention,
)


class AttentionBuilder(OpBuilder):
    NAME = "attention"
    sources = ("kernel.cpp",)
    operators = (_decode_attention,)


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
    return _decode_attention(query, key, value, mask, scale)
