"""The pointwise functions of DeepSpeed's `transformer_inference` and `spatial_inference`."""

import torch
from torch import Tensor

from opdeck.ops.activation import bias_activation

from .model_settings import Activation

__all__ = [
    "_vector_add",
    "gated_activation",
    "moe_res_matmul",
    "nhwc_bias_add",
    "nhwc_bias_add_add",
    "nhwc_bias_add_bias_add",
]
SUFFIXED = ("bias_add", "bias_gelu", "bias_relu", "bias_residual", "residual_add_bias")

# By ActivationFuncType: the function, and whether it gates.
_ACTIVATIONS = {1: ("gelu_tanh", False), 2: ("relu", False), 3: ("gelu", True), 4: ("silu", True)}


def activate(
    x: Tensor, bias: Tensor | None, kind: int, function: Activation | None = None
) -> Tensor:
    """`function` takes the place of the one that `kind` stands for."""
    if kind not in _ACTIVATIONS:
        raise ValueError(f"DeepSpeed's activations are numbered 1 to 4, not {kind!r}")
    name, gated = _ACTIVATIONS[kind]
    bias = bias if bias is None else bias.reshape(-1)
    if not callable(function):
        return bias_activation(x, bias, function or name, gated=gated)
    x = x if bias is None else x + bias
    if not gated:
        return function(x)
    value, gate = x.chunk(2, -1)
    return value * function(gate)


def _sum(first: Tensor, *others: Tensor) -> Tensor:
    """Accumulates in fp32, and rounds once."""
    total = first.to(torch.promote_types(first.dtype, torch.float32), copy=True)
    for other in others:
        total += other
    return total.to(first.dtype)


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
    """A bias of one element is DeepSpeed's uninitialized placeholder for no bias."""
    return input + residual if bias.numel() == 1 else _sum(input, residual, bias.reshape(-1))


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
    """Like DeepSpeed's, `mlp_after_attn` ignores `add_bias`, and with post-norm `mp_size` too."""
    tensors = hidden, residual, attention, attention_bias, final_bias
    ranks = 1 if mlp_after_attn and not pre_layer_norm else mp_size
    flags = ranks, mlp_after_attn, add_bias or mlp_after_attn, pre_layer_norm
    return add_share_of_residual(*tensors, *flags)


def add_share_of_residual(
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
    """Writes into `residual`. An all-reduce follows, so replicated terms are divided by `mp_size`.

    Injected layers call this in place of `residual_add_bias`, to match their model's results.
    """
    shared, own = residual.float() + final_bias, hidden.float()
    if not mlp_after_attn:
        own = own + attention
    elif pre_layer_norm:
        shared += attention
    if add_bias and (pre_layer_norm or not mlp_after_attn):
        shared += attention_bias
    return residual.copy_(own.add(shared, alpha=1 / mp_size))


def _vector_add(a: Tensor, b: Tensor, gamma: float) -> Tensor:
    return a.add_(b) if gamma == 1 else a.copy_(b.float().add(a, alpha=gamma))


def moe_res_matmul(residual: Tensor, coef: Tensor, output: Tensor) -> Tensor:
    """`coef` holds a weight for each channel of `residual`, then one for each of `output`."""
    first, second = coef.float().reshape(2, output.shape[-1])
    return output.copy_(torch.addcmul(residual * first, output, second))


def nhwc_bias_add(activation: Tensor, bias: Tensor) -> Tensor:
    """The channels are the second of four dimensions, or else the last."""
    if activation.dim() != 4:
        return bias_add(activation, bias)
    return bias_add(activation.movedim(1, -1), bias).movedim(-1, 1)


def nhwc_bias_add_add(activation: Tensor, bias: Tensor, other: Tensor) -> Tensor:
    return _sum(activation, _along_channels(bias, activation), other)


def nhwc_bias_add_bias_add(
    activation: Tensor, bias: Tensor, other: Tensor, other_bias: Tensor
) -> Tensor:
    biases = _along_channels(bias.float() + other_bias, activation)
    return _sum(activation, biases, other)


def _along_channels(bias: Tensor, activation: Tensor) -> Tensor:
    return bias.reshape(-1, 1, 1) if activation.dim() == 4 else bias.reshape(-1)
