"""What the samples do not show of attention: batch invariance, and extreme arguments."""

import math

import pytest
import torch
from support import native_only

from opdeck.op_builder.checks import ArgumentError
from opdeck.ops import decode_attention, paged_attention, tiled_attention
from opdeck.ops.attention import reference, stock

uses_native_kernels = native_only("attention")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("group", "size", "window"), [(1, 32, 0), (3, 136, 0), (1, 64, 70)])
def test_a_token_has_the_same_bits_in_a_long_prompt_and_alone(dtype, group, size, window):
    """The prompt has several panels, whose rows skip the keys that they cannot see."""
    torch.manual_seed(size)
    tokens = 301
    query = torch.randn(1, 2 * group, tokens, size, dtype=dtype)
    key, value = torch.randn(2, 1, tokens, 2, size, dtype=dtype).transpose(2, 3)
    whole = tiled_attention(query, key, value, causal=True, window=window)
    wide = (tensor.double() for tensor in (query, key, value))
    expected = reference.attention(*wide, None, None, size**-0.5, True, window, 0.0)
    torch.testing.assert_close(whole, expected.to(dtype))
    for token in range(tokens):
        seen = slice(max(token + 1 - window, 0) if window else 0, token + 1)
        alone = decode_attention(query[:, :, token, None], key[:, :, seen], value[:, :, seen])
        assert torch.equal(alone[:, 0], whole[:, token])


@pytest.mark.parametrize("softcap", [2.0, 50.0, 1e5, 1e9, 3e38, 1e39, math.inf])
def test_a_soft_cap_of_any_size_keeps_the_scores_precision(softcap):
    query, key, value = torch.randn(3, 1, 2, 19, 16)
    scores = query.double() @ key.double().mT / 4
    if softcap < math.inf:
        scores = (scores / softcap).tanh() * softcap
    expected = (scores.softmax(-1) @ value.double()).transpose(1, 2).flatten(2).float()
    ends = torch.full((1, 19), 19)
    in_one_page = (torch.tensor([[0]]), torch.zeros_like(ends), ends)
    args = (query, key, value, None, None, 0.25, False, 0, softcap)
    for actual in (
        tiled_attention(query, key, value, softcap=softcap),
        paged_attention(query, key, value, *in_one_page, softcap=softcap),
        reference.attention(*args),
        stock.attention(*args),
    ):
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("function", "count"), [(tiled_attention, 3), (decode_attention, 3), (paged_attention, 6)]
)
def test_a_query_without_dimensions_is_refused(function, count):
    with pytest.raises(ArgumentError):
        function(*[torch.tensor(1.0)] * count)
