"""The norms in plain torch."""

import torch
from torch import Tensor

from ._builder import BIAS_GRAD, INPUT_GRAD, WEIGHT_GRAD


def check_arguments(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
    if x.dim() == 0:
        raise RuntimeError("opdeck: x must have at least one dimension")
    for name, tensor in (("x", x), ("weight", weight), ("bias", bias)):
        if tensor is not None and not tensor.is_floating_point():
            raise RuntimeError(f"opdeck: {name} must be a float tensor, not {tensor.dtype}")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.shape != x.shape[-1:]:
            raise RuntimeError(
                f"opdeck: {name} must have shape {list(x.shape[-1:])}, not {list(tensor.shape)}"
            )


def statistics(x: Tensor, eps: float, rms: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The centred values, the mean and the reciprocal deviation, in fp32 or wider."""
    centred = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = centred.new_zeros(x.shape[:-1])
    # The second round removes what rounding the mean left behind.
    for _ in range(0 if rms else 2):
        shift = centred.mean(-1)
        centred, mean = centred - shift.unsqueeze(-1), mean + shift
    return centred, mean, torch.rsqrt(centred.square().mean(-1) + eps)


def norm_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, Tensor, Tensor]:
    check_arguments(x, weight, bias)
    centred, mean, rstd = statistics(x, eps, rms)
    y = centred * rstd.unsqueeze(-1)
    if weight is not None:
        y = y * weight
    if bias is not None:
        y = y + bias
    return y.to(x.dtype).contiguous(), mean.contiguous(), rstd.contiguous()


def add_norm_forward(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total = (x + residual).contiguous()
    y, mean, rstd = norm_forward(total, weight, bias, eps, rms)
    return y, total, mean, rstd


def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool) -> Tensor:
    return norm_forward(x, weight, bias, eps, rms)[0]


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, Tensor]:
    return add_norm_forward(x, residual, weight, bias, eps, rms)[:2]


def norm_backward(
    grad: Tensor,
    grad_sum: Tensor | None,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    wanted: int,
    rms: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    grad, rstd = grad.to(mean.dtype), rstd.unsqueeze(-1)
    normed = (x - mean.unsqueeze(-1)) * rstd
    grad_x, grad_weight, grad_bias = x.new_empty(0), mean.new_empty(0), mean.new_empty(0)
    if wanted & INPUT_GRAD:
        scaled = grad if weight is None else grad * weight
        grad_x = scaled - normed * (scaled * normed).mean(-1, keepdim=True)
        if not rms:
            grad_x = grad_x - scaled.mean(-1, keepdim=True)
        grad_x = grad_x * rstd if grad_sum is None else grad_x * rstd + grad_sum
        grad_x = grad_x.to(x.dtype).contiguous()
    if wanted & WEIGHT_GRAD:
        grad_weight = _sum_rows(grad * normed)
    if wanted & BIAS_GRAD:
        grad_bias = _sum_rows(grad)
    return grad_x, grad_weight, grad_bias


def _sum_rows(values: Tensor) -> Tensor:
    return values.unsqueeze(0).sum(tuple(range(values.dim())))
