"""Paged attention's operators and their checks."""

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import Output, check_dtype, check_floats, check_shape, require
from opdeck.ops._common.in_place import check_writable
from opdeck.ops.attention import narrow
from opdeck.ops.attention.operators import check_packing, check_sinks

from . import reference


def _check_pages(keys: Tensor, values: Tensor) -> None:
    is_known = keys.dtype in (*FLOAT_TYPES, torch.uint8, torch.float64)
    require(is_known, "keys must be float32, bfloat16, float16 or uint8, not ", keys.dtype)
    check_dtype(values, keys.dtype, "values")
    require(
        keys.dim() == 4 and all(size > 0 for size in keys.shape[:3]),
        "keys must be [pages, kv_heads, page_size, size], with at least one token, not ",
        keys.shape,
    )
    size = values.shape[3] if values.dim() == 4 else keys.shape[3]
    check_shape(values, (*keys.shape[:3], size), "values")
    check_packing(keys)
    check_packing(values)


def _check_matrix(indices: Tensor, name: str) -> None:
    check_dtype(indices, torch.int64, name)
    require(indices.dim() == 2, name, " must have two dimensions, not ", indices.shape)


def _attended(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    starts: Tensor,
    ends: Tensor,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
) -> Output:
    check_floats(query, "query")
    _check_pages(keys, values)
    is_wider = keys.dtype is torch.float32 and query.dtype.itemsize < 4
    require(not is_wider, "float32 keys need a query in float32, not in ", query.dtype)
    require(query.dim() == 4, "query must have four dimensions, not ", query.shape)
    (batch, heads, length, _), kv_heads = query.shape, keys.shape[1]
    require(heads % kv_heads == 0, "the keys' ", kv_heads, " heads must divide query's ", heads)
    check_shape(query, (batch, heads, length, narrow.head_size(keys)), "query")
    _check_matrix(table, "table")
    check_shape(table, (batch, table.shape[1]), "table")
    for name, limits in (("starts", starts), ("ends", ends)):
        check_dtype(limits, torch.int64, name)
        check_shape(limits, (batch, length), name)
    require(softcap >= 0, "softcap must not be negative")
    check_sinks(query, sinks)
    return Output((batch, length, heads * narrow.head_size(values)), query.dtype)


def _check_write(
    keys: Tensor, values: Tensor, new_keys: Tensor, new_values: Tensor, slots: Tensor
) -> None:
    _check_pages(keys, values)
    check_writable(keys, "keys")
    check_writable(values, "values")
    _check_matrix(slots, "slots")
    batch, length = slots.shape
    for name, new, pages in (("new_keys", new_keys, keys), ("new_values", new_values, values)):
        check_dtype(new, pages.dtype, name)
        check_shape(new, (batch, pages.shape[1], length, pages.shape[3]), name)


paged_attention = Operator(
    "paged_attention(Tensor query, Tensor keys, Tensor values, Tensor table, Tensor starts,"
    " Tensor ends, float scale, float softcap, Tensor? sinks) -> Tensor",
    outputs=_attended,
    reference=reference.paged_attention,
    replayable=True,
)
write_pages_ = Operator(
    "write_pages_(Tensor(a!) keys, Tensor(b!) values, Tensor new_keys, Tensor new_values,"
    " Tensor slots) -> ()",
    outputs=_check_write,
    reference=reference.write_pages_,
    replayable=True,
)


class PagedAttentionBuilder(OpBuilder):
    """Builds `paged_attention` and `write_pages`."""

    NAME = "paged_attention"
    sources = ("cpu/kernel.cpp",)
    operators = (paged_attention, write_pages_)
