"""The gated delta rule's public function."""

from torch import Tensor

from opdeck.ops._common.in_place import call_in_place

from .operators import gated_delta_rule_, state_for


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    state: Tensor | None = None,
    scale: float | None = None,
    normalize: bool = False,
) -> Tensor:
    """Each token's output. `state` is updated in place; without it, the rule starts from zeros.

    For each token and head, the state `S` is multiplied by `exp(log_decay)` and then gains
    `outer(key, beta * (value - key @ S))`. The output is `scale * query @ S`.

    - `query` and `key` are `[batch, tokens, key_heads, key_size]`, and `normalize` gives them unit
      length. `scale` is `key_size ** -0.5` by default.
    - `value` is `[batch, tokens, heads, value_size]`. Consecutive heads share a key head.
    - `log_decay` and `beta` are `[batch, tokens, heads]`.
    - `state` is `[batch, heads, key_size, value_size]`, in fp32.
    """
    shape, dtype = state_for(query, value)
    if state is None:
        state = query.new_zeros(shape, dtype=dtype)
    if scale is None:
        scale = max(query.shape[3], 1) ** -0.5
    args = (query, key, value, log_decay, beta, scale, normalize, state)
    return call_in_place(gated_delta_rule_, *args, written=(state,))
