"""The norm's public functions."""

from torch import Tensor

from opdeck._utils.tensors import is_autocasting

from .operators import add_norm, autocast_widens, norm

_norm = norm.call  # a tenth faster than calling the object, on one row


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last dimension."""
    return _norm(x, weight, bias, eps, False)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x**2) + eps) * weight` over the last dimension."""
    return _norm(x, weight, None, eps, True)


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


def _add_and_normalize(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, Tensor]:
    widens = not x.is_cpu and is_autocasting(x) and autocast_widens(x, rms)
    if widens or x.dtype is not residual.dtype or x.shape != residual.shape:
        total = x + residual
        return norm(total, weight, bias, eps, rms), total
    return add_norm(x, residual, weight, bias, eps, rms)
