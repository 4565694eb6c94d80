"""LAMB's rule in plain torch."""

from typing import NamedTuple

from torch import Tensor

from opdeck.ops._common.optimizers.rule import Moment, Rate, Rule, Tensors, one_minus_power


class Settings(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    inner_eps: float
    weight_decay: float
    min_ratio: float
    max_ratio: float
    maximize: bool
    bias_correction: bool
    squares: Tensor
    passes: int


def _advance(
    value: Tensor, grad: Tensor, moments: Tensors, rate: Rate, step: Tensor, s: Settings
) -> Tensors:
    first = moments[0] * s.beta1 + grad * (1 - s.beta1)
    return value, first, (moments[1] * s.beta2).addcmul_(grad, grad, value=1 - s.beta2)


def _direction(value: Tensor, moments: Tensors, step: Tensor, s: Settings) -> Tensor:
    first, second = moments
    if s.bias_correction:
        first = first / one_minus_power(s.beta1, step)
        second = second / one_minus_power(s.beta2, step)
    return first / ((second + s.inner_eps).sqrt() + s.eps) + value * s.weight_decay


_MOMENTS = Moment("exp_avg", is_signed=True), Moment("exp_avg_sq", is_signed=False)
RULE = Rule("lamb", _MOMENTS, Settings, _advance, _direction)
