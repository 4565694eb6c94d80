"""transformers' experts, on stacks of quantized matrices.

They need a class of their own, since transformers chooses an experts implementation for a whole
configuration and not for one module.
"""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from opdeck._utils.objects.module_copies import shallow_copy
from opdeck._utils.tensors import Randn
from opdeck.inject.batch_invariant.products import invariant_mode_for
from opdeck.nn.layer_state import require_quantized
from opdeck.nn.layers import float_class, matrix_names, quantized_weights, was_transposed
from opdeck.ops.activation import gated_silu
from opdeck.quantization.packed_tensor import has_codes
from opdeck.quantization.products import multiply_by_experts
from opdeck.quantization.weight import type_name

_TRIAL_WIDTH = 2


class QuantizedExperts(nn.Module):
    """The class that quantized experts get: those that use `ExpertsInterface`, and Llama 4's.

    The module keeps its attributes. Its weights are `QuantizedWeight` stacks of shape `[experts,
    out_features, in_features]`, and each takes one grouped kernel call. Only `inject_model` and the
    loaders make one.
    """

    __module__ = "opdeck.integrations.transformers"  # its name in pickles

    # Defaults for a module that does not set them.
    has_gate = True
    has_bias = False
    has_post_expert_norm = False
    act_fn: Callable[[Tensor], Tensor]

    @property
    def is_transposed(self) -> bool:
        """For peft. It flips when the stacks are transposed, so adapters keep their shapes."""
        return bool(vars(self).get("is_transposed")) != was_transposed(self)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        require_quantized(self, name, param)
        super().register_parameter(name, param)

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
    ) -> Tensor:
        """Return the weighted sum of each token's chosen experts.

        Args:
            hidden_states: `[tokens, width]`.
            top_k_index: `[tokens, k]`, the chosen experts. Without it, the rows are divided evenly
                among the experts in order, as in Llama 4.
            top_k_weights: `[tokens, k]`, the weight of each choice.
        """
        if top_k_index is not None and top_k_weights is not None:
            each = expert_outputs(self, hidden_states.unsqueeze(1), top_k_index)
            return (each * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)
        if top_k_index is not None or top_k_weights is not None:
            raise TypeError("give both top_k_index and top_k_weights, or neither")
        count = getattr(self, matrix_names(self)[0]).shape[0]
        runs = hidden_states.reshape(count, -1, hidden_states.shape[-1])
        choices = torch.arange(count, device=runs.device)[:, None].expand(runs.shape[:2])
        return expert_outputs(self, runs, choices).flatten(0, 1)

    def extra_repr(self) -> str:
        weights = quantized_weights(self).items()
        return ", ".join(f"{name}={list(w.shape)} {type_name(w)}" for name, w in weights)


def expert_outputs(experts: nn.Module, x: Tensor, choices: Tensor) -> Tensor:
    """`[tokens, choices, width]`, for an `x` with a row for each token or for each choice."""

    def project(rows: Tensor, name: str) -> Tensor:
        stack = getattr(experts, name)
        with nullcontext() if has_codes(stack) else invariant_mode_for(rows):
            y = multiply_by_experts(rows, stack, choices)
        return y + getattr(experts, f"{name}_bias")[choices] if experts.has_bias else y

    up, down = matrix_names(experts)
    y = project(x, up)
    # A module is batch-invariant by itself.
    is_module = isinstance(getattr(experts, "act_fn", None), nn.Module)
    with nullcontext() if is_module else invariant_mode_for(y):
        y = _activate(experts, y)
    y = project(y, down)
    if experts.has_post_expert_norm:
        return _by_float_class(experts, "_apply_post_expert_norm", y, choices.flatten())
    return y


def _activate(experts: nn.Module, x: Tensor) -> Tensor:
    activation: Callable[[Tensor], Tensor] = getattr(experts, "act_fn", None)  # type: ignore[assignment]
    if not experts.has_gate:
        return activation(x)
    own_gate = getattr(float_class(experts), "_apply_gate", None)
    if own_gate is not None and own_gate.__name__ != "_default_apply_gate":
        return _by_float_class(experts, "_apply_gate", x)
    if type(activation).__name__ in ("SiLU", "SiLUActivation") and not torch.is_grad_enabled():
        return gated_silu(x)
    gate, up = x.chunk(2, -1)
    return activation(gate) * up


def _by_float_class(experts: nn.Module, method: str, x: Tensor, *others: Tensor) -> Tensor:
    as_it_was = object.__new__(float_class(experts))  # the method may call others of its class
    as_it_was.__dict__ = experts.__dict__
    with invariant_mode_for(x):
        rows = getattr(type(as_it_was), method)(as_it_was, x.flatten(0, 1), *others)
    return rows.unflatten(0, x.shape[:2])


def with_small_stacks(experts: nn.Module, random: Randn, count: int, width: int) -> nn.Module:
    """A copy of the module for a trial, with narrow gated experts in float, as `[out, in]`."""
    probe = shallow_copy(experts)
    probe._parameters = {
        "gate_up_proj": nn.Parameter(random(count, 2 * _TRIAL_WIDTH, width) / width**0.5),
        "down_proj": nn.Parameter(random(count, width, _TRIAL_WIDTH)),
    }
    return probe
