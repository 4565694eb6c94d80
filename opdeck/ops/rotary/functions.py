"""The rotary embedding's public functions."""

from torch import Tensor

from . import operators


def split_rotary(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Split joined projections into query, key and value heads, and rotate the first two.

    `qkv` is `[batch, tokens, (heads + 2 * kv_heads) * size]`; `cos` and `sin` are
    `[batch or 1, tokens, size]`. Value `i` of a head turns with value `i + size / 2`, as in Llama.
    Each result is `[batch, its heads, tokens, size]`.
    """
    return operators.split_rotary(qkv, cos, sin, heads, kv_heads)
