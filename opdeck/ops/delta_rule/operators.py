"""The gated delta rule's operators and their checks."""

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import Output, check_dtype, check_floats, check_shape, require

from . import reference

_TOKENS = "Tensor query, Tensor key, Tensor value, Tensor log_decay, Tensor beta"


def _outputs(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None,
    *_: object,
) -> tuple[Output, Output]:
    check_floats(query, "query")
    check_dtype(key, query.dtype, "key")
    check_dtype(value, query.dtype, "value")
    check_floats(log_decay, "log_decay")
    check_floats(beta, "beta")
    shapes = (query.shape, " and ", value.shape)
    is_by_head = query.dim() == value.dim() == 4
    require(is_by_head, "query and value must have four dimensions, not ", *shapes)
    (batch, tokens, key_heads, key_size), (heads, value_size) = query.shape, value.shape[2:]
    is_grouped = key_heads > 0 and heads % key_heads == 0
    require(is_grouped, "value's ", heads, " heads must be a multiple of query's ", key_heads)
    check_shape(key, query.shape, "key")
    check_shape(value, (batch, tokens, heads, value_size), "value")
    check_shape(log_decay, (batch, tokens, heads), "log_decay")
    check_shape(beta, (batch, tokens, heads), "beta")
    wide = torch.promote_types(query.dtype, torch.float32)
    final = Output((batch, heads, key_size, value_size), wide)
    check_dtype(state, final.dtype, "state")
    check_shape(state, final.shape, "state")
    return Output(value.shape, value.dtype), final


def _output_in_place(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    *_: object,
) -> Output:
    output, _final = _outputs(query, key, value, log_decay, beta, state)
    for size, stride in zip(state.shape, state.stride(), strict=True):
        is_own = size <= 1 or stride != 0
        require(is_own, "state is expanded, so it cannot be written in place")
    return output


delta_rule = Operator(
    f"gated_delta_rule({_TOKENS}, Tensor? state, float scale, bool normalize) -> (Tensor, Tensor)",
    outputs=_outputs,
    reference=reference.gated_delta_rule,
    replayable=True,
)
delta_rule_in_place = Operator(
    f"gated_delta_rule_({_TOKENS}, Tensor(a!) state, float scale, bool normalize) -> Tensor",
    outputs=_output_in_place,
    reference=reference.gated_delta_rule_,
    replayable=True,
)


class DeltaRuleBuilder(OpBuilder):
    NAME = "delta_rule"
    sources = ("cpu/kernel.cpp",)
    operators = (delta_rule, delta_rule_in_place)
