"""The norms of DeepSpeed's `transformer_inference` extension."""

from torch import Tensor

from opdeck.ops import norm

__all__ = [
    "_layer_norm_residual",
    "layer_norm",
    "layer_norm_fp16",
    "layer_norm_fp32",
    "layer_norm_residual_store_pre_ln_res",
    "pre_rms_norm",
    "rms_norm",
]


def layer_norm(input: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    return norm.layer_norm(input, gamma, beta, epsilon)


layer_norm_fp16 = layer_norm_fp32 = layer_norm  # the names that LayerNormOp asks for


def layer_norm_residual_store_pre_ln_res(
    input: Tensor, bias: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor, epsilon: float
) -> list[Tensor]:
    """The norm of `input + bias + residual`, and that sum. The sum is made in fp32."""
    biased = input.float() + bias.reshape(-1)
    results = norm.add_layer_norm(biased, residual.float(), gamma, beta, epsilon)
    return [result.to(input.dtype) for result in results]


def _layer_norm_residual(
    input: Tensor, bias: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor, epsilon: float
) -> Tensor:
    return layer_norm_residual_store_pre_ln_res(input, bias, residual, gamma, beta, epsilon)[0]


def rms_norm(input: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    return norm.rms_norm(input, gamma, epsilon)


def pre_rms_norm(input: Tensor, residual: Tensor, gamma: Tensor, epsilon: float) -> list[Tensor]:
    """The norm of `input + residual`, and that sum."""
    return list(norm.add_rms_norm(input, residual, gamma, epsilon))
