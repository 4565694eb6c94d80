"""transformers' experts, on stacks of quantized matrices."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from opdeck.nn.layer_state import require_quantized
from opdeck.nn.layers import float_class, matrix_names, quantized_weights
from opdeck.ops.activation import gated_silu
from opdeck.quantization.products import multiply_by_experts


class QuantizedExperts(nn.Module):
    """What injection turns a module that uses transformers' `ExpertsInterface` into.

    It keeps that one's attributes. Its stacks are `[experts, out_features, in_features]`, and each
    takes one grouped kernel call.
    """

    __module__ = "opdeck.integrations.transformers"  # its name in pickles

    has_gate: bool
    has_bias: bool
    act_fn: Callable[[Tensor], Tensor]

    @property
    def is_transposed(self) -> bool:
        """peft asks. This hides the float class's attribute for as long as the class is ours."""
        return False

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        require_quantized(self, name, param)
        super().register_parameter(name, param)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        up, down = matrix_names(self)
        inner = self._activate(self._project(hidden_states.unsqueeze(1), up, top_k_index))
        each = self._project(inner, down, top_k_index)
        return (each * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)

    def _project(self, x: Tensor, name: str, choices: Tensor) -> Tensor:
        y = multiply_by_experts(x, getattr(self, name), choices)
        return y + getattr(self, f"{name}_bias")[choices] if self.has_bias else y

    def _activate(self, x: Tensor) -> Tensor:
        if not self.has_gate:
            return self.act_fn(x)
        kind = float_class(self)
        gate = kind._apply_gate  # type: ignore[attr-defined]
        is_usual = gate.__name__ == "_default_apply_gate" and not torch.is_grad_enabled()
        if is_usual and type(self.act_fn).__name__ in ("SiLU", "SiLUActivation"):
            return gated_silu(x)
        as_it_was = object.__new__(kind)  # the gate may call other methods of its class
        as_it_was.__dict__ = self.__dict__
        return gate(as_it_was, x.flatten(0, 1)).unflatten(0, x.shape[:2])

    def extra_repr(self) -> str:
        weights = quantized_weights(self).items()
        return ", ".join(f"{name}={list(w.shape)} int{w.bits}" for name, w in weights)
