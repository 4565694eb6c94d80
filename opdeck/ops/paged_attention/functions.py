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
    """Scaled dot-product attention on a paged KV cache, for sequences of different lengths.

    Pages, slots and table entries that no query of a sequence attends to may hold anything. Any
    other index that is out of range raises `IndexError`, or on a GPU fails a device-side assertion.
    A graph may be replayed with new indices.

    A kernel's time follows the number of tokens attended to, and on the CPU the result is bitwise
    that of `tiled_attention`. Without a kernel, time and memory follow the table's width. `scale`,
    `softcap` and `sinks` are as for `tiled_attention`.

    Args:
        query: `[batch, heads, length, size]`.
        keys: `[pages, kv_heads, page_size, size]`, in the query's dtype, in a 16-bit float dtype,
            or as the uint8 rows of an int8 KV cache.
        values: `[pages, kv_heads, page_size, value_size]`, in the dtype of `keys`.
        table: The int64 page table, `[batch, columns]`. Token `t` of sequence `b` is at position
            `t % page_size` of page `table[b, t // page_size]`.
        starts: int64 `[batch, length]`: the first token that each query attends to.
        ends: Likewise, the token after its last. A query with an empty range gives zeros.

    Returns:
        `[batch, length, heads * value_size]`.
    """
    scale = default_scale(query) if scale is None else scale
    tensors = (query, keys, values, table, starts, ends)
    return operators.paged_attention(*tensors, scale, softcap or 0.0, sinks)


def write_pages(
    keys: Tensor, values: Tensor, new_keys: Tensor, new_values: Tensor, slots: Tensor
) -> None:
    """Writes new tokens into a paged KV cache, in place.

    A slot that is named twice may get parts of either token. On a GPU, the new tokens must not be
    a view of slots that the call writes.

    Args:
        keys: The pages of keys, as for `paged_attention`.
        values: The pages of values.
        new_keys: `[batch, kv_heads, length, size]`, in the pages' dtype.
        new_values: `[batch, kv_heads, length, value_size]`.
        slots: int64 `[batch, length]`: where each token goes, as `page * page_size + position`.
    """
    args = (keys, values, new_keys, new_values, slots)
    call_in_place(operators.write_pages_, *args, written=(keys, values))
