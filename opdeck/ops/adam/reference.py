"""Adam's rule in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from opdeck.ops._common.optimizers.rule import (
    Call,
    Moment,
    Rate,
    Rule,
    Tensors,
    TorchStep,
    one_minus_power,
)


class Settings(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    maximize: bool
    bias_correction: bool


def _advance(
    value: Tensor, grad: Tensor, moments: Tensors, rate: Rate, step: Tensor, s: Settings
) -> Tensors:
    if s.weight_decay and s.decoupled:
        value = value * (1 - rate * s.weight_decay)
    elif s.weight_decay:
        grad = grad.add(value, alpha=s.weight_decay)
    # Interpolate from the nearer end, as torch's lerp does. XLA's would lose a small gradient.
    first = grad.lerp(moments[0], s.beta1) if s.beta1 < 0.5 else moments[0].lerp(grad, 1 - s.beta1)
    seconds = [(moments[1] * s.beta2).addcmul_(grad, grad, value=1 - s.beta2)]
    for highest in moments[2:]:  # XLA's maximum may pass over a NaN
        seconds.append(torch.where((highest > seconds[0]) | highest.isnan(), highest, seconds[0]))
    deviation = seconds[-1].sqrt()
    if s.bias_correction:
        rate = rate / one_minus_power(s.beta1, step)
        deviation /= one_minus_power(s.beta2, step).sqrt()
    return value - rate * first / deviation.add_(s.eps), first, *seconds


def _in_torch(call: Call) -> TorchStep | None:
    s, is_amsgrad = call.settings, bool(call.moments[2])
    options = {"beta1": s.beta1, "beta2": s.beta2, "eps": s.eps, "weight_decay": s.weight_decay}
    operator = "aten::_fused_adamw_" if s.decoupled else "aten::_fused_adam_"
    options |= {"amsgrad": is_amsgrad, "maximize": s.maximize}
    return TorchStep(operator, options) if s.bias_correction else None


_MOMENTS = (
    Moment("exp_avg", is_signed=True),
    Moment("exp_avg_sq", is_signed=False),
    Moment("max_exp_avg_sq", is_signed=False, is_optional=True),
)
RULE = Rule("adam", _MOMENTS, Settings, _advance, in_torch=_in_torch)
