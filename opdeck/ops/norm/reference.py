"""The norms in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.bits import force_rounding

# The bits of norm_backward's `wanted`. A gradient that is not wanted comes back empty.
INPUT_GRAD, WEIGHT_GRAD, BIAS_GRAD = 1, 2, 4


def statistics(x: Tensor, eps: float, rms: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The centred values, the mean and the reciprocal deviation, in fp32 or wider."""
    centred = x.to(torch.promote_types(x.dtype, torch.float32))
    if rms:
        return centred, centred.new_zeros(x.shape[:-1]), _reciprocal_root(centred, eps)
    mean = centred.mean(-1)
    centred = centred - mean.unsqueeze(-1)
    # A second round removes what rounding the mean left behind. Its own error goes with the
    # deviation, and adds up where a device sums in long runs, so it helps only a larger mean.
    shift = centred.mean(-1)
    centred = centred - shift.unsqueeze(-1)
    rstd = _reciprocal_root(centred, eps)
    return centred, torch.where(mean.abs() * rstd > 1, mean + shift, mean), rstd


def _reciprocal_root(centred: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(centred.square().mean(-1) + eps)


def norm_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, Tensor, Tensor]:
    centred, mean, rstd = statistics(x, eps, rms)
    y = centred * rstd.unsqueeze(-1)
    if weight is not None:
        y = y * weight
    if bias is not None:
        y = y + bias
    return y.to(x.dtype), mean, rstd


def add_norm_forward(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total = force_rounding(x + residual)
    y, mean, rstd = norm_forward(total, weight, bias, eps, rms)
    return y, total, mean, rstd


def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool) -> Tensor:
    return norm_forward(x, weight, bias, eps, rms)[0]


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, Tensor]:
    return add_norm_forward(x, residual, weight, bias, eps, rms)[:2]


def gated_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float,
    group_size: int,
    gate_first: bool,
    sigmoid: bool,
) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    gate = gate.to(wide.dtype)
    gated = wide * (gate.sigmoid() if sigmoid else F.silu(gate))
    groups = (x.shape[-1] // group_size, group_size)
    rstd = _reciprocal_root((gated if gate_first else wide).unflatten(-1, groups), eps)
    y = (gated.unflatten(-1, groups) * rstd.unsqueeze(-1)).flatten(-2)
    return (y if weight is None else y * weight).to(x.dtype)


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
        grad_x = grad_x.to(x.dtype)
    if wanted & WEIGHT_GRAD:
        grad_weight = _sum_rows(grad * normed)
    if wanted & BIAS_GRAD:
        grad_bias = _sum_rows(grad)
    return grad_x, grad_weight, grad_bias


def _sum_rows(values: Tensor) -> Tensor:
    return values.unsqueeze(0).sum(tuple(range(values.dim())))
