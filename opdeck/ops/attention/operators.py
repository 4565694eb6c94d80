"""Attention's operators and their checks."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import (
    Output,
    check_dtype,
    check_floats,
    check_rows,
    check_shape,
    require,
)
from opdeck.op_builder.contract.composite import Composite
from opdeck.op_builder.selection.dispatch import has_kernel

from . import narrow, reference, stock


def _check_heads(query: Tensor, key: Tensor, value: Tensor, is_narrow: bool) -> None:
    check_floats(query, "query")
    stored = key.dtype if is_narrow else query.dtype
    is_known = not is_narrow or stored in (*narrow.STORED_TYPES, torch.float64)
    require(is_known, "key must be float16, bfloat16 or uint8, not ", stored)
    check_dtype(key, stored, "key")
    check_dtype(value, stored, "value")
    shapes = (query.shape, " and ", key.shape)
    require(query.dim() == key.dim() == 4, "query and key must have four dimensions, not ", *shapes)
    heads, kv_heads = query.shape[1], key.shape[1]
    divides = kv_heads > 0 and heads % kv_heads == 0
    require(divides, "key's ", kv_heads, " heads must divide query's ", heads)


def check_packing(heads: Tensor) -> None:
    if heads.dtype is torch.uint8:
        is_whole = narrow.row_bytes(narrow.head_size(heads)) == heads.shape[3]
        require(is_whole, "no head packs into ", heads.shape[3], " bytes")


def _value_size(key: Tensor, value: Tensor) -> int:
    size = value.shape[3] if value.dim() == 4 else key.shape[3]
    check_shape(value, (*key.shape[:3], size), "value")
    check_packing(key)
    check_packing(value)
    return narrow.head_size(value)


def check_sinks(query: Tensor, sinks: Tensor | None) -> None:
    if sinks is None:
        return
    if sinks.dtype is not torch.float32:
        check_dtype(sinks, query.dtype, "sinks")
    check_shape(sinks, query.shape[:3] if sinks.dim() == 3 else query.shape[1:2], "sinks")


def _check_broadcasts_to_scores(
    tensor: Tensor | None, dtype: torch.dtype, name: str, scores: tuple[int, ...]
) -> None:
    """Each of its first three sizes is the scores' or 1."""
    check_dtype(tensor, dtype, name)
    expected = list(scores)
    if tensor is not None and tensor.dim() == 4:
        expected[:3] = [1 if tensor.shape[dim] == 1 else scores[dim] for dim in range(3)]
    check_shape(tensor, tuple(expected), name)


def _many_tokens(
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
    *,
    is_narrow: bool = False,
) -> Output:
    _check_heads(query, key, value, is_narrow)
    (_, heads, length, _), (batch, _, tokens, _) = query.shape, key.shape
    check_shape(query, (batch, heads, length, narrow.head_size(key)), "query")
    size = _value_size(key, value)
    scores = (batch, heads, length, tokens)
    _check_broadcasts_to_scores(mask, torch.bool, "mask", scores)
    _check_broadcasts_to_scores(bias, query.dtype, "bias", scores)
    require(window >= 0 and softcap >= 0, "window and softcap must not be negative")
    check_sinks(query, sinks)
    return Output((batch, length, heads * size), query.dtype)


def _one_token(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, _: float) -> Output:
    output = _adjusted_token(query, key, value, mask, 1.0, 0.0, None)
    check_dtype(mask, torch.bool, "mask")
    return output


def _adjusted_token(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
    *,
    is_narrow: bool = False,
) -> Output:
    _check_heads(query, key, value, is_narrow)
    heads, (batch, _, tokens, _) = query.shape[1], key.shape
    check_shape(query, (batch, heads, 1, narrow.head_size(key)), "query")
    size = _value_size(key, value)
    if mask is not None and mask.dtype is not query.dtype:
        check_dtype(mask, torch.bool, "mask")
    is_shared = mask is not None and mask.shape[:1] == (1,)
    check_shape(mask, (1 if is_shared else batch, 1, 1, tokens), "mask")
    require(softcap >= 0, "softcap must not be negative")
    check_sinks(query, sinks)
    return Output((batch, 1, heads * size), query.dtype)


def _packed(x: Tensor) -> Output:
    check_rows(x, "x")
    return Output((*x.shape[:-1], narrow.row_bytes(x.shape[-1])), torch.uint8)


def _on_device(query: Tensor, *rest: Any) -> Tensor:
    has_backend_kernel = has_kernel(AttentionBuilder, "attention", query.device.type)
    return (attention.overload if has_backend_kernel else stock.attention)(query, *rest)


_MANY_TOKENS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? bias, float scale,"
    " bool causal, int window, float softcap"
)
_ONE_TOKEN = "Tensor query, Tensor key, Tensor value, Tensor? mask, float scale"

attention = Operator(
    f"attention({_MANY_TOKENS}) -> Tensor",
    outputs=_many_tokens,
    reference=reference.attention,
    host_only=True,
    replayable=True,
)
attention_with_sinks = Operator(
    f"attention_with_sinks({_MANY_TOKENS}, Tensor sinks) -> Tensor",
    outputs=_many_tokens,
    reference=reference.attention,
    host_only=True,
    replayable=True,
)
# Off the CPU, prefill is left to torch, unless a backend brings a kernel for it.
attention_on_device = Composite(
    f"attention_on_device({_MANY_TOKENS}) -> Tensor",
    outputs=_many_tokens,
    reference=reference.attention,
    function=_on_device,
)
decode_attention = Operator(
    f"decode_attention({_ONE_TOKEN}) -> Tensor",
    outputs=_one_token,
    reference=reference.decode_attention,
    replayable=True,
)
# Decoding with a soft cap, sinks or an additive mask. The CPU uses the operators above for these.
adjusted_decode_attention = Operator(
    f"adjusted_decode_attention({_ONE_TOKEN}, float softcap, Tensor? sinks) -> Tensor",
    outputs=_adjusted_token,
    reference=reference.adjusted_decode_attention,
    device_only=True,
)
# These two read keys and values as narrow.py stores them, whatever the queries' dtype.
narrow_attention = Operator(
    f"narrow_attention({_MANY_TOKENS}, Tensor? sinks) -> Tensor",
    outputs=partial(_many_tokens, is_narrow=True),
    reference=reference.attention,
    host_only=True,
    replayable=True,
)
narrow_decode_attention = Operator(
    f"narrow_decode_attention({_ONE_TOKEN}, float softcap, Tensor? sinks) -> Tensor",
    outputs=partial(_adjusted_token, is_narrow=True),
    reference=reference.adjusted_decode_attention,
    device_only=True,
)
pack_heads = Operator(
    "pack_heads(Tensor x) -> Tensor", outputs=_packed, reference=narrow.pack_heads, replayable=True
)


class AttentionBuilder(OpBuilder):
    """Builds `tiled_attention` and `decode_attention`, and attention on a low-precision cache."""

    NAME = "attention"
    sources = ("cpu/kernel.cpp",)
    operators = (
        attention,
        attention_with_sinks,
        attention_on_device,
        decode_attention,
        adjusted_decode_attention,
        narrow_attention,
        narrow_decode_attention,
        pack_heads,
    )
