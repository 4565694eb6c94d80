"""The fused ops of a decoder layer, against torch's and transformers' own."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import native_only
from torch.testing import assert_close

from opdeck.ops import decode_attention, gated_silu, split_rotary

uses_native_kernels = native_only("activation", "attention", "rotary")
small = st.integers(1, 3)


@given(rows=small, width=st.integers(1, 300), grad=st.booleans())
def test_gated_silu(rows, width, grad):
    torch.manual_seed(width)
    x = (10 * torch.randn(rows, 2 * width)).requires_grad_(grad)
    gate, value = x.double().chunk(2, -1)
    y = gated_silu(x)
    assert y.requires_grad == grad
    assert_close(y, (F.silu(gate) * value).float(), rtol=1e-6, atol=1e-30)


@given(batch=small, tokens=small, kv_heads=small, group=small, half=st.integers(1, 40))
def test_split_rotary(batch, tokens, kv_heads, group, half):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    torch.manual_seed(half)
    q, k, v = (torch.randn(batch, tokens, n * kv_heads, 2 * half) for n in (group, 1, 1))
    cos, sin = torch.randn(2, batch, tokens, 2 * half)
    actual = split_rotary(torch.cat([q, k, v], 2).flatten(2), cos, sin, group * kv_heads, kv_heads)
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    assert_close(actual, (*apply_rotary_pos_emb(q, k, cos, sin), v))


@given(small, small, small, st.integers(1, 200), st.integers(1, 130), st.booleans())
def test_decode_attention(batch, kv_heads, group, tokens, size, masked):
    torch.manual_seed(tokens)
    query = torch.randn(batch, group * kv_heads, 1, size)
    key, value = torch.randn(2, batch, kv_heads, tokens, size)
    mask = torch.rand(batch, 1, 1, tokens) > 0.3 if masked else None
    wide = (t.double() for t in (query, key, value))
    expected = F.scaled_dot_product_attention(*wide, mask, enable_gqa=True)
    assert_close(decode_attention(query, key, value, mask), expected.float().view(batch, 1, -1))


def test_bad_shapes_name_the_cause():
    ones = torch.ones
    with pytest.raises(RuntimeError, match="even size"):
        gated_silu(ones(3))
    with pytest.raises(RuntimeError, match=r"qkv must have shape \[1, 2, 32\]"):
        split_rotary(ones(1, 2, 24), ones(1, 2, 8), ones(1, 2, 8), 2, 1)
    cache = ones(1, 2, 5, 8)
    with pytest.raises(RuntimeError, match="2 heads must divide query's 3"):
        decode_attention(ones(1, 3, 1, 8), cache, cache)
    with pytest.raises(RuntimeError, match=r"mask must have shape \[1, 1, 1, 5\]"):
        decode_attention(ones(1, 2, 1, 8), cache, cache, ones(1, 1, 1, 4, dtype=torch.bool))
