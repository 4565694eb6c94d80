"""Paged attention's operators and their checks."""

from typing import Any

from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import Output
from opdeck.ops.attention import narrow

from . import reference


def _attended(query: Tensor, keys: Tensor, values: Tensor, *rest: Any) -> Output:
    batch, heads, length, _ = query.shape
    return Output((batch, length, heads * narrow.head_size(values)), query.dtype)


def _check_write(*tensors: Tensor) -> None:
    pass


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
    NAME = "paged_attention"
    operators = (paged_attention, write_pages_)
