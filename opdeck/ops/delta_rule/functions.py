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
    """The linear attention of Gated DeltaNet, which Qwen3.5 and Qwen3-Next use.

    Each head keeps a matrix `S`. For each token, `S` is multiplied by `exp(log_decay)`, and then
    `outer(key, beta * (value - key @ S))` is added. The token's output is `scale * query @ S`. On
    opdeck's kernels, the results are bitwise the same however the tokens are divided among calls.

    Args:
        query: `[batch, tokens, key_heads, key_size]`.
        key: Like `query`.
        value: `[batch, tokens, heads, value_size]`, in the same dtype, which is also the result's
            shape. Consecutive heads share a key head.
        log_decay: `[batch, tokens, heads]`.
        beta: Like `log_decay`. Where both are zero, as for padding, the state does not change.
        state: `[batch, heads, key_size, value_size]`, in fp32. It is updated in place. Without it,
            `S` starts from zeros.
        scale: The default is `key_size ** -0.5`.
        normalize: First divide each query and key by `sqrt(sum(x**2) + 1e-6)`.
    """
    shape, dtype = state_for(query, value)
    if state is None:
        state = query.new_zeros(shape, dtype=dtype)
    if scale is None:
        scale = max(query.shape[3], 1) ** -0.5
    args = (query, key, value, log_decay, beta, scale, normalize, state)
    return call_in_place(gated_delta_rule_, *args, written=(state,))
