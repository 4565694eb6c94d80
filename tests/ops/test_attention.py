"""The CPU's attention gives a token the same bits however it is called."""

import pytest
import torch
from support import native_only

from opdeck.ops import decode_attention, tiled_attention
from opdeck.ops.attention import reference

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
