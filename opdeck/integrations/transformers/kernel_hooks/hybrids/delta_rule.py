"""The gated delta rule of Qwen3.5, Qwen3-Next and others, for a prompt and for one token."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.tensors import Randn
from opdeck.op_builder.checks import ArgumentError
from opdeck.ops.delta_rule import DeltaRuleBuilder, gated_delta_rule
from opdeck.ops.delta_rule.operators import gated_delta_rule_, state_for

from .substitute import Arguments, Substitute


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
) -> tuple[Tensor, Tensor | None] | None:
    try:
        if initial_state is None:
            state = query.new_zeros(state_for(query, value).shape, dtype=torch.float32)
        else:  # a graph drops this copy, where the cache only copies the new state back
            state = initial_state.clone()
        normalize = bool(use_qk_l2norm_in_kernel)
        output = gated_delta_rule(query, key, value, g, beta, state=state, normalize=normalize)
    except ArgumentError:  # the model's own function takes more mixes of dtypes
        return None
    return output, state if output_final_state else None


def _trials(random: Randn) -> Iterator[Arguments]:
    """Heads are not grouped here, since transformers 5.17 repeats them before the call."""
    for tokens, dtype, has_state, normalize in (
        (67, torch.float32, True, True),  # past a chunk's end
        (1, torch.float32, True, False),
        (3, torch.bfloat16, False, True),
    ):
        query, key = random(2, 2, tokens, 3, 8).to(dtype)
        yield {
            "query": query * 1e-3,  # so that the epsilon shows
            "key": key / 4,
            "value": random(2, tokens, 3, 5).to(dtype),
            "g": -F.softplus(random(2, tokens, 3) - 2),
            "beta": 2 * random(2, tokens, 3).sigmoid().to(dtype),
            "initial_state": random(2, 3, 8, 5) if has_state else None,
            "output_final_state": has_state,
            "use_qk_l2norm_in_kernel": normalize,
        }


SUBSTITUTES = tuple(
    Substitute(name, _delta_rule, DeltaRuleBuilder, gated_delta_rule_, _trials)
    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
)
