"""The matrix multiplications of DeepSpeed's `transformer_inference` extension."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.bits import bit_cast
from opdeck.ops import norm
from opdeck.ops.quantizer import operators

from .model_settings import Activation
from .norms import _layer_norm_residual
from .pointwise import activate, bias_add

__all__: list[str] = []
SUFFIXED = (
    "add_padding",
    "einsum_sec_sm_ecm",
    "fused_gemm_gelu",
    "linear_layer",
    "mlp_gemm",
    "pad_transform",
    "qkv_gemm",
    "rms_mlp_gemm",
    "rms_qkv_gemm",
    "vector_matmul",
)
_PADDED_KEYS = 128
_GELU = 1  # in ActivationFuncType


def dequantize(weight: Tensor, scale: Tensor, groups: int, *, dtype: torch.dtype) -> Tensor:
    if weight.dtype != torch.int8 or scale.numel() != groups or weight.numel() % groups:
        raise ValueError(f"a quantized weight is int8 in {groups} groups, each with one scale")
    rows = bit_cast(weight.detach(), torch.uint8).reshape(groups, -1)
    step, size = scale.float().reshape(groups, 1), rows.shape[1]
    return operators.dequantize(rows, step, None, 8, size, size, True, dtype).view(weight.shape)


def _matmul(x: Tensor, weight: Tensor, scale: Tensor, is_int8: bool, transposed: bool) -> Tensor:
    if is_int8:
        return F.linear(x, dequantize(weight, scale, scale.numel(), dtype=x.dtype))
    return F.linear(x, weight) if transposed else x @ weight


def vector_matmul(
    input: Tensor, weight: Tensor, async_op: bool, scale: Tensor, is_int8: bool, transposed: bool
) -> Tensor:
    return _matmul(input, weight, scale, is_int8, transposed)


def qkv_gemm(
    input: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    gamma: Tensor,
    beta: Tensor,
    epsilon: float,
    add_bias: bool,
    *form: bool,
) -> list[Tensor]:
    normed = norm.layer_norm(input, gamma, beta, epsilon)
    output = _matmul(normed, weight, scale, *form)
    return [bias_add(output, bias) if add_bias else output, normed]


def rms_qkv_gemm(
    input: Tensor, weight: Tensor, scale: Tensor, gamma: Tensor, epsilon: float, *form: bool
) -> list[Tensor]:
    normed = norm.rms_norm(input, gamma, epsilon)
    return [_matmul(normed, weight, scale, *form), normed]


def mlp_gemm(
    input: Tensor,
    residual: Tensor,
    input_bias: Tensor | None,
    up: Tensor,
    down: Tensor,
    bias: Tensor,
    gamma: Tensor,
    beta: Tensor,
    epsilon: float,
    pre_layer_norm: bool,
    mlp_after_attn: bool,
    up_scale: Tensor,
    down_scale: Tensor,
    is_int8: bool,
    activation: int,
    transposed: bool,
    *,
    function: Activation | None = None,
) -> list[Tensor]:
    """`function` is the model's activation. Without one, a post-norm layer's GELU is exact."""
    if function is None and activation == _GELU and not pre_layer_norm:
        function = "gelu"
    if mlp_after_attn and input_bias is not None:
        normed = _layer_norm_residual(input, input_bias, residual, gamma, beta, epsilon)
    elif mlp_after_attn:
        normed = norm.add_layer_norm(input, residual, gamma, beta, epsilon)[0]
    else:
        normed = norm.layer_norm(residual, gamma, beta, epsilon)
    inner = _matmul(normed, up, up_scale, is_int8, transposed)
    inner = activate(inner, bias, activation, function)
    return [_matmul(inner, down, down_scale, is_int8, transposed), normed]


def rms_mlp_gemm(
    input: Tensor,
    residual: Tensor,
    up: Tensor,
    down: Tensor,
    gamma: Tensor,
    epsilon: float,
    up_scale: Tensor,
    down_scale: Tensor,
    is_int8: bool,
    activation: int,
    transposed: bool,
    *,
    function: Activation | None = None,
) -> list[Tensor]:
    normed, total = norm.add_rms_norm(input, residual, gamma, epsilon)
    inner = _matmul(normed, up, up_scale, is_int8, transposed)
    inner = activate(inner, None, activation, function)
    return [_matmul(inner, down, down_scale, is_int8, transposed), total]


def fused_gemm_gelu(
    input: Tensor,
    up: Tensor,
    up_scale: Tensor,
    bias: Tensor,
    down: Tensor,
    down_scale: Tensor,
    *form: bool,
    function: Activation | None = None,
) -> Tensor:
    inner = activate(_matmul(input, up, up_scale, *form), bias, _GELU, function)
    return _matmul(inner, down, down_scale, *form)


def linear_layer(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    add_bias: bool,
    as_heads: bool,
    heads: int,
    transposed: bool,
    rope_theta: float,
) -> Tensor:
    """With `as_heads`, `[3, batch, heads, tokens, padded size]`."""
    output = F.linear(input, weight if transposed else weight.T, bias if add_bias else None)
    if not as_heads:
        return output
    output = output.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return (_padded(output) if output.shape[-1] % 64 else output).contiguous()


def add_padding(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    return [_padded(query), _padded(key, _PADDED_KEYS), _padded(value, _PADDED_KEYS)]


def pad_transform(query: Tensor, key: Tensor, value: Tensor, heads: int, pad: bool) -> list[Tensor]:
    parts = [x.unflatten(2, (heads, -1)).transpose(1, 2).contiguous() for x in (query, key, value)]
    return add_padding(*parts) if pad else parts


def _padded(x: Tensor, tokens: int | None = None) -> Tensor:
    length, size = x.shape[-2:]
    if size > 128 or length > (tokens or length):
        raise ValueError(f"{length} tokens of size {size} are past DeepSpeed's padded sizes")
    wide = 32 if size < 32 else 64 if size < 64 else 128
    return F.pad(x, (0, wide - size, 0, (tokens or length) - length))


def einsum_sec_sm_ecm(dispatch: Tensor, tokens: Tensor) -> Tensor:
    return torch.einsum("sec,sm->ecm", dispatch, tokens)
