"""The gated delta rule's operator and its checks."""

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import Output, check_dtype, check_floats, check_shape, require
from opdeck.ops._common.in_place import check_writable

from . import reference


def state_for(query: Tensor, value: Tensor) -> Output:
    shapes = (query.shape, " and ", value.shape)
    is_by_head = query.dim() == value.dim() == 4
    require(is_by_head, "query and value must have four dimensions, not ", *shapes)
    shape = (query.shape[0], value.shape[2], query.shape[3], value.shape[3])
    return Output(shape, torch.promote_types(query.dtype, torch.float32))


def _output(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    scale: float,
    normalize: bool,
    state: Tensor,
) -> Tensor:
    check_floats(query, "query")
    check_dtype(key, query.dtype, "key")
    check_dtype(value, query.dtype, "value")
    check_floats(log_decay, "log_decay")
    check_floats(beta, "beta")
    expected = state_for(query, value)
    (batch, tokens, key_heads, _), (heads, value_size) = query.shape, value.shape[2:]
    is_grouped = key_heads > 0 and heads % key_heads == 0
    require(is_grouped, "value's ", heads, " heads must be a multiple of query's ", key_heads)
    check_shape(key, query.shape, "key")
    check_shape(value, (batch, tokens, heads, value_size), "value")
    check_shape(log_decay, (batch, tokens, heads), "log_decay")
    check_shape(beta, (batch, tokens, heads), "beta")
    check_dtype(state, expected.dtype, "state")
    check_shape(state, expected.shape, "state")
    check_writable(state, "state")
    return value


gated_delta_rule_ = Operator(
    "gated_delta_rule_(Tensor query, Tensor key, Tensor value, Tensor log_decay, Tensor beta,"
    " float scale, bool normalize, Tensor(a!) state) -> Tensor",
    outputs=_output,
    reference=reference.gated_delta_rule_,
    replayable=True,
)


class DeltaRuleBuilder(OpBuilder):
    """Builds `gated_delta_rule`."""

    NAME = "delta_rule"
    sources = ("cpu/kernel.cpp",)
    operators = (gated_delta_rule_,)
