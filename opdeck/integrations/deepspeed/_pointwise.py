"""The pointwise functions of DeepSpeed's `transformer_inference` and `spatial_inference`."""

import torch
from torch import Tensor

from opdeck.ops.activation import bias_activation

__all__ = [
    "_vector_add",
    "gated_activation",
    "moe_res_matmul",
    "nhwc_bias_add",
    "nhwc_bias_add_add",
    "nhwc_bias_add_bias_add",
]
TYPED = ("bias_add", "bias_gelu", "bias_relu", "bias_residual", "residual_add_bias")

# By ActivationFuncType: the function, and whether it gates.
_ACTIVATIONS = {1: ("gelu_tanh", False), 2: ("relu", False), 3: ("gelu", True), 4: ("silu", True)}


def activate(x: Tensor, bias: Tensor | None, kind: int, *, is_exact: bool = False) -> Tensor:
    if kind not in _ACTIVATIONS:
        raise ValueError(f"DeepSpeed's activations are numbered 1 to 4, not {kind!r}")
    name, gated = _ACTIVATIONS[kind]
    name = name.removesuffix("_tanh") if is_exact else name
    return bias_activation(x, bias if bias is None else bias.reshape(-1), name, gated=gated)


def bias_add(input: Tensor, bias: Tensor) -> Tensor:
    return bias_activation(input, bias.reshape(-1), "identity")


def bias_gelu(input: Tensor, bias: Tensor) -> Tensor:
    return activate(input, bias, 1)


def bias_relu(input: Tensor, bias: Tensor) -> Tensor:
    return activate(input, bias, 2)


def gated_activation(activation: Tensor, bias: Tensor, kind: int) -> Tensor:
    if kind not in (3, 4):
        raise ValueError(f"the gated activations are GATED_GELU and GATED_SILU, not {kind!r}")
    return activate(activation, bias, kind)


def bias_residual(input: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    """One uninitialized value stands for no bias."""
    return input + residual if bias.numel() == 1 else bias_add(input, bias).add_(residual)


def residual_add_bias(
    hidden: Tensor,
    residual: Tensor,
    attention: Tensor,
    attention_bias: Tensor,
    final_bias: Tensor,
    mp_size: int,
    mlp_after_attn: bool,
    add_bias: bool,
    pre_layer_norm: bool,
) -> Tensor:
    """Into `residual`. The ranks' results are summed next, so what all of them have is divided."""
    shared, own = residual.float() + final_bias, hidden.float()
    if not mlp_after_attn:
        own = own + attention
    elif pre_layer_norm:
        shared += attention
    if add_bias and (pre_layer_norm or not mlp_after_attn):
        shared += attention_bias
    return residual.copy_(own.add(shared, alpha=1 / mp_size))


def _vector_add(a: Tensor, b: Tensor, gamma: float) -> Tensor:
    return a.copy_(b.add(a, alpha=gamma))


def moe_res_matmul(residual: Tensor, coef: Tensor, output: Tensor) -> Tensor:
    """`coef` holds a weight for each channel of `residual`, then one for each of `output`."""
    first, second = coef.reshape(2, output.shape[-1])
    return output.copy_(torch.addcmul(residual * first, output, second))


def nhwc_bias_add(activation: Tensor, bias: Tensor) -> Tensor:
    """The channels are the second of four dimensions, or else the last."""
    if activation.dim() != 4:
        return bias_add(activation, bias)
    return bias_add(activation.movedim(1, -1), bias).movedim(-1, 1)


def nhwc_bias_add_add(activation: Tensor, bias: Tensor, other: Tensor) -> Tensor:
    return nhwc_bias_add(activation, bias).add_(other)


def nhwc_bias_add_bias_add(
    activation: Tensor, bias: Tensor, other: Tensor, other_bias: Tensor
) -> Tensor:
    return nhwc_bias_add(activation, bias + other_bias).add_(other)
