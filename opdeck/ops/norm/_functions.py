"""The public functions, which pick the cheapest operator that gives the right answer.

float64, forward-mode AD and torch.func's transforms take the reference, which they see through.
"""

import torch
from torch import Tensor, float64, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_call_boxed,
    _has_torch_function_variadic,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from opdeck.ops._gradients import is_transformed, needs_backward

from . import _autograd, reference

_autograd.register()

_norm = torch.ops.opdeck.norm.default
_norm_handle = _norm._handle
_add_norm = torch.ops.opdeck.add_norm.default
_norm_forward = torch.ops.opdeck.norm_forward.default
_add_norm_forward = torch.ops.opdeck.add_norm_forward.default

# The (rms, device type) pairs for which autocast runs torch's own norm in fp32.
_AUTOCAST_TO_FP32 = frozenset(
    (name == "rms_norm", key.lower())
    for name in ("layer_norm", "rms_norm")
    for key in ("CUDA", "XPU", "MPS")
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", f"Autocast{key}")
)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last dimension."""
    return _normalize(x, weight, bias, eps, False)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x**2) + eps) * weight` over the last dimension."""
    return _normalize(x, weight, None, eps, True)


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """`(layer_norm(x + residual), x + residual)` in one pass."""
    return _add_and_normalize(x, residual, weight, bias, eps, False)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(x + residual), x + residual)` in one pass."""
    return _add_and_normalize(x, residual, weight, None, eps, True)


def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> Tensor:
    # One row takes about 3 µs, of which each further Python call would be 3%: so no helpers.
    if not x.is_cpu and _autocast_widens(x, rms):
        x = x.float()
    if x.dtype is float64 or forward_ad._current_level >= 0 or _are_functorch_transforms_active():
        return reference.norm(x, weight, bias, eps, rms)
    if is_grad_enabled() and (
        x.requires_grad
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
    ):
        return _norm_forward(x, weight, bias, eps, rms)[0]
    if is_dynamo_compiling() or _has_torch_function_variadic(x, weight, bias):
        return _norm(x, weight, bias, eps, rms)
    # torch.ops looks for __torch_function__ on the numbers too, which is a tenth of such a call.
    return _dispatch_call_boxed(_norm_handle, x, weight, bias, eps, rms)


def _add_and_normalize(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, Tensor]:
    if (
        x.dtype is not residual.dtype
        or x.shape != residual.shape
        or x.dtype is float64
        or is_transformed()
        or (not x.is_cpu and _autocast_widens(x, rms))
    ):
        total = x + residual
        return _normalize(total, weight, bias, eps, rms), total
    if needs_backward(x, residual, weight, bias):
        return _add_norm_forward(x, residual, weight, bias, eps, rms)[:2]
    return _add_norm(x, residual, weight, bias, eps, rms)


def _autocast_widens(x: Tensor, rms: bool) -> bool:
    device_type = x.device.type
    return (
        x.dtype in (torch.bfloat16, torch.float16)
        and (rms, device_type) in _AUTOCAST_TO_FP32
        and torch.is_autocast_enabled(device_type)
    )
