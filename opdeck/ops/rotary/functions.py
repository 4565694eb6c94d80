"""The rotary embedding's public functions."""

from torch import Tensor

from . import operators


def split_rotary(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits a fused QKV projection into heads, and applies RoPE to the queries and keys.

    Element `i` of a head is rotated with element `i + size / 2`, as in Llama.

    Args:
        qkv: `[batch, tokens, (heads + 2 * kv_heads) * size]`.
        cos: `[batch or 1, tokens, size]`.
        sin: Like `cos`.
        heads: The number of query heads.
        kv_heads: The number of key heads, and of value heads.

    Returns:
        The query, key and value, each as `[batch, its heads, tokens, size]`.
    """
    return operators.split_rotary(qkv, cos, sin, heads, kv_heads)
