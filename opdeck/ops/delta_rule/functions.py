"""The gated delta rule's public functions."""

import torch
from torch import Tensor

from opdeck.op_builder.checks import require

from .operators import delta_rule, delta_rule_in_place


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    *,
    scale: float | None = None,
    normalize: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each token's output, and the state after the last. Without a `state`, it starts at zero.

    For each token and head, the state `S` is multiplied by `exp(log_decay)` and then gains
    `outer(key, beta * (value - key @ S))`. The output is `scale * query @ S`.

    - `query` and `key` are `[batch, tokens, key_heads, key_size]`, and `normalize` gives them unit
      length. `scale` is `key_size ** -0.5` by default.
    - `value` is `[batch, tokens, heads, value_size]`. Consecutive heads share a key head.
    - `log_decay` and `beta` are `[batch, tokens, heads]`.
    - `state` is `[batch, heads, key_size, value_size]`, in fp32.
    """
    return delta_rule(query, key, value, log_decay, beta, state, _scale(query, scale), normalize)


def gated_delta_rule_(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    scale: float | None = None,
    normalize: bool = False,
) -> Tensor:
    """As `gated_delta_rule`, but it updates `state` in place, and gives only the outputs."""
    tensors = (query, key, value, log_decay, beta, state)
    require(state is not None, "state must be a tensor, since it is written in place")
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    require(not needs_grad, "gated_delta_rule_ has no gradient: call gated_delta_rule")
    return delta_rule_in_place(*tensors, _scale(query, scale), normalize)


def _scale(query: Tensor, given: float | None) -> float:
    if given is not None:
        return given
    return max(query.shape[-1], 1) ** -0.5 if query.dim() else 1.0
