"""Paged attention's public functions."""

from torch import Tensor

from opdeck.op_builder.selection.dispatch import has_kernel
from opdeck.ops._common.in_place import call_in_place
from opdeck.ops.attention.functions import default_scale

from . import operators


def has_paged_kernel(device_type: str) -> bool:
    """Without one, a call costs as much as if each row of its table were full."""
    return has_kernel(operators.PagedAttentionBuilder, "paged_attention", device_type)


def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Scaled dot-product attention, as `[batch, length, heads * values' size]`.

    `query` is `[batch, heads, length, size]`, and `keys` and `values` are
    `[pages, kv_heads, page_size, *]`. Token `t` of sequence `b` is at place `t % page_size` of page
    `table[b, t // page_size]`. Query `i` sees the tokens from `starts[b, i]` up to `ends[b, i]`.
    What no query sees may hold anything. The rest is as for `tiled_attention`.
    """
    scale = default_scale(query) if scale is None else scale
    tensors = (query, keys, values, table, starts, ends)
    return operators.paged_attention(*tensors, scale, softcap or 0.0, sinks)


def write_pages(
    keys: Tensor, values: Tensor, new_keys: Tensor, new_values: Tensor, slots: Tensor
) -> None:
    """Puts token `i` of `new_keys[b]` at place `slots[b, i]`, which counts through all pages."""
    args = (keys, values, new_keys, new_values, slots)
    call_in_place(operators.write_pages_, *args, written=(keys, values))
