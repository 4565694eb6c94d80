"""The norm's public functions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES, is_autocasting
from opdeck.op_builder.checks import require
from opdeck.op_builder.selection.dispatch import has_kernel

from .operators import NormBuilder, add_norm, autocast_widens, gated_norm, norm

_norm = norm.call  # a tenth faster than calling the object, on one row


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last dimension.

    As in all the norms, `weight` and `bias` may have another float dtype than `x`, and the result
    has the dtype of `x`. A row's sum of squares must fit in fp32.
    """
    return (_norm if x.is_cpu else fastest_norm)(x, weight, bias, eps, False)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x**2) + eps) * weight` over the last dimension."""
    return (_norm if x.is_cpu else fastest_norm)(x, weight, None, eps, True)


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


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    group_size: int | None = None,
    gate_first: bool = False,
    activation: str = "silu",
) -> Tensor:
    """`rms_norm(x) * activation(gate)`, or with `gate_first`, `rms_norm(x * activation(gate))`.

    Its gradient is computed in plain torch.

    Args:
        x: The values, which are normalized over the last dimension.
        gate: A tensor with the shape and dtype of `x`.
        weight: A vector that multiplies the result.
        eps: Added to the mean of the squares.
        group_size: Normalize each group of so many values separately. It must divide the row.
        gate_first: Apply the gate before the norm.
        activation: "silu" or "sigmoid".
    """
    is_known = activation in ("silu", "sigmoid")
    require(is_known, 'activation must be "silu" or "sigmoid", not ', repr(activation))
    if group_size is None:
        group_size = max(x.shape[-1], 1) if x.dim() else 1
    return gated_norm(x, gate, weight, eps, group_size, gate_first, activation == "sigmoid")


def fastest_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> Tensor:
    """Runs our kernel if there is one. Otherwise torch's fused norm, which beats the reference."""
    if x.is_cpu and has_kernel(NormBuilder, "norm", "cpu"):
        return _norm(x, weight, bias, eps, rms)
    tensors = [tensor for tensor in (x, weight, bias) if tensor is not None]
    dtypes = {tensor.dtype for tensor in tensors}
    if _has_kernels("norm", tensors) or not dtypes.issubset(FLOAT_TYPES):
        return _norm(x, weight, bias, eps, rms)
    wide = x
    if len(dtypes) > 1:  # torch's takes one dtype
        wide, weight, bias = x.float(), _widened(weight), _widened(bias)
    try:
        if rms:
            y = F.rms_norm(wide, x.shape[-1:], weight, eps)
        else:
            y = F.layer_norm(wide, x.shape[-1:], weight, bias, eps)
    except RuntimeError:
        norm.check(x, weight, bias, eps, rms)  # for the error that every kernel gives
        raise
    return (y if wide is x or _is_widened(x, rms) else y.to(x.dtype)).contiguous()


def _has_kernels(operator: str, tensors: list[Tensor]) -> bool:
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    needed = (f"{operator}_forward", "norm_backward") if needs_grad else (operator,)
    return all(has_kernel(NormBuilder, name, tensors[0].device.type) for name in needed)


def _widened(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float()


def _is_widened(x: Tensor, rms: bool) -> bool:
    return not x.is_cpu and is_autocasting(x) and autocast_widens(x, rms)


def _add_and_normalize(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, Tensor]:
    is_fused = x.dtype is residual.dtype and x.shape == residual.shape
    if is_fused and not x.is_cpu:
        tensors = [tensor for tensor in (x, residual, weight, bias) if tensor is not None]
        is_fused = _has_kernels("add_norm", tensors) and not _is_widened(x, rms)
    if is_fused:
        return add_norm(x, residual, weight, bias, eps, rms)
    total = x + residual
    return fastest_norm(total, weight, bias, eps, rms), total
