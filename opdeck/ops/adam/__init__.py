"""Adam and AdamW for many tensors in one pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder
from opdeck.ops._optimizers.operators import Operators
from opdeck.ops._optimizers.rule import Moment, Rule, one_minus_power
from opdeck.ops._optimizers.update import Update, check_betas

__all__ = ["AdamBuilder", "adam_"]


class Settings(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    maximize: bool
    bias_correction: bool


def _advance(value: Any, grad: Any, moments: Any, rate: Any, step: Tensor, s: Settings) -> Any:
    if s.weight_decay and s.decoupled:
        value = value * (1 - rate * s.weight_decay)
    elif s.weight_decay:
        grad = grad.add(value, alpha=s.weight_decay)
    first = moments[0].lerp(grad, 1 - s.beta1)
    seconds = [(moments[1] * s.beta2).addcmul_(grad, grad, value=1 - s.beta2)]
    for highest in moments[2:]:  # XLA's maximum may pass over a NaN
        seconds.append(torch.where((highest > seconds[0]) | highest.isnan(), highest, seconds[0]))
    deviation = seconds[-1].sqrt()
    if s.bias_correction:
        rate = rate / one_minus_power(s.beta1, step)
        deviation /= one_minus_power(s.beta2, step).sqrt()
    return value - rate * first / deviation.add_(s.eps), first, *seconds


_MOMENTS = (
    Moment("exp_avg", True),
    Moment("exp_avg_sq", False),
    Moment("max_exp_avg_sq", False, True),
)
OPERATORS = Operators(Rule("adam", _MOMENTS, Settings, _advance))


class AdamBuilder(OpBuilder):
    NAME = "adam"
    sources = ("cpu/kernel.cpp",)
    operators = tuple(OPERATORS)


def adam_(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor],
    *,
    max_exp_avg_sqs: Sequence[Tensor] = (),
    compensations: Sequence[Tensor] = (),
    lr: float | Tensor = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    bias_correction: bool = True,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """One Adam step, in place, for tensors on one device.

    Each of `steps` holds one fp32 value, the steps taken so far, and grows by one. Gradients are
    read as `grad / grad_scale` and never written. A `found_inf` other than zero skips the step.
    """
    lists = (params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, compensations, (), steps)
    settings = {"lr": lr, **check_betas(betas), "eps": eps, "weight_decay": weight_decay}
    settings |= {"decoupled": decoupled_weight_decay, "maximize": maximize}
    settings["bias_correction"] = bias_correction
    Update(OPERATORS, lists, settings, grad_scale=grad_scale, found_inf=found_inf).run()
