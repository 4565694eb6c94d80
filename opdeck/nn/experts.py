"""A mixture's experts, on stacks of quantized matrices."""

from typing import Any

import torch
from torch import Tensor

from opdeck.ops.activation import gated_silu
from opdeck.quantization.weight import multiply_by_experts

from .quantized_module import QuantizedModule


class QuantizedExperts(QuantizedModule):
    """What injection turns a module of transformers' experts into. It keeps that one's attributes,
    and its stacks are `[experts, out_features, in_features]`."""

    _float_class: Any
    _takes_floats = True
    act_fn: Any

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        up, down = self._matrices
        inner = self._activate(self._project(hidden_states.unsqueeze(1), up, top_k_index))
        each = self._project(inner, down, top_k_index)
        return (each * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)

    def _project(self, x: Tensor, name: str, choices: Tensor) -> Tensor:
        y = multiply_by_experts(x, getattr(self, name), choices)
        return y + getattr(self, f"{name}_bias")[choices] if self.has_bias else y

    def _activate(self, x: Tensor) -> Tensor:
        if not self.has_gate:
            return self.act_fn(x)
        gate = self._float_class._apply_gate
        is_usual = gate.__name__ == "_default_apply_gate" and not torch.is_grad_enabled()
        if is_usual and type(self.act_fn).__name__ in ("SiLU", "SiLUActivation"):
            return gated_silu(x)
        as_it_was = object.__new__(self._float_class)
        as_it_was.__dict__ = vars(self)
        return gate(as_it_was, x.flatten(0, 1)).unflatten(0, x.shape[:2])

    def extra_repr(self) -> str:
        return ", ".join(f"{n}={list(w.shape)} int{w.bits}" for n, w in self._weights().items())
