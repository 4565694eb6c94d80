"""Attention's operators and their checks."""

from typing import Any

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import Output, check_dtype, check_floats, check_shape, require
from opdeck.op_builder.contract.composite import Composite
from opdeck.op_builder.selection.dispatch import has_kernel

from . import reference, stock


def _check_heads(query: Tensor, key: Tensor, value: Tensor) -> None:
    check_floats(query, "query")
    check_dtype(key, query.dtype, "key")
    check_dtype(value, query.dtype, "value")
    shapes = (query.shape, " and ", key.shape)
    require(query.dim() == key.dim() == 4, "query and key must have four dimensions, not ", *shapes)
    heads, kv_heads = query.shape[1], key.shape[1]
    divides = kv_heads > 0 and heads % kv_heads == 0
    require(divides, "key's ", kv_heads, " heads must divide query's ", heads)


def _many_tokens(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Output:
    mask, bias, _, _, window, softcap = rest
    _check_heads(query, key, value)
    (_, heads, length, _), (batch, kv_heads, tokens, size) = query.shape, key.shape
    check_shape(query, (batch, heads, length, size), "query")
    size = value.shape[3] if value.dim() == 4 else size
    check_shape(value, (batch, kv_heads, tokens, size), "value")
    for name, tensor, dtype in (("mask", mask, torch.bool), ("bias", bias, query.dtype)):
        check_dtype(tensor, dtype, name)
        own = tensor.shape if tensor is not None and tensor.dim() == 4 else (0, 0, 0)
        leading = (1 if own[d] == 1 else n for d, n in enumerate((batch, heads, length)))
        check_shape(tensor, (*leading, tokens), name)
    require(window >= 0 and softcap >= 0, "window and softcap must not be negative")
    return Output((batch, length, heads * size), query.dtype)


def _one_token(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, _: float) -> Output:
    _check_heads(query, key, value)
    heads, (batch, _, tokens, size) = query.shape[1], key.shape
    check_shape(query, (batch, heads, 1, size), "query")
    check_shape(value, key.shape, "value")
    check_dtype(mask, torch.bool, "mask")
    is_shared = mask is not None and mask.shape[:1] == (1,)
    check_shape(mask, (1 if is_shared else batch, 1, 1, tokens), "mask")
    return Output((batch, 1, heads * size), query.dtype)


def _on_device(query: Tensor, *rest: Any) -> Tensor:
    is_backends = has_kernel(AttentionBuilder, "attention", query.device.type)
    return (attention.overload if is_backends else stock.attention)(query, *rest)


_MANY_TOKENS = (
    "(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? bias, float scale,"
    " bool causal, int window, float softcap) -> Tensor"
)

attention = Operator(
    f"attention{_MANY_TOKENS}",
    outputs=_many_tokens,
    reference=reference.attention,
    host_only=True,
    replayable=True,
)
# Off the CPU, prompts are left to torch, unless a backend brings a kernel for them.
attention_on_device = Composite(
    f"attention_on_device{_MANY_TOKENS}",
    outputs=_many_tokens,
    reference=reference.attention,
    function=_on_device,
)
decode_attention = Operator(
    "decode_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float scale) -> Tensor",
    outputs=_one_token,
    reference=reference.decode_attention,
    replayable=True,
)


class AttentionBuilder(OpBuilder):
    NAME = "attention"
    sources = ("cpu/kernel.cpp",)
    operators = (attention, attention_on_device, decode_attention)
