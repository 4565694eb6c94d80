"""LAMB (You et al., 2020) for many tensors in two passes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from opdeck.op_builder import OpBuilder
from opdeck.op_builder.checks import require
from opdeck.ops._optimizers.operators import Operators
from opdeck.ops._optimizers.rule import Moment, Rule, one_minus_power
from opdeck.ops._optimizers.update import Update, check_betas

__all__ = ["LambBuilder", "lamb_"]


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


def _advance(value: Any, grad: Any, moments: Any, rate: Any, step: Tensor, s: Settings) -> Any:
    first = moments[0] * s.beta1 + grad * (1 - s.beta1)
    return value, first, (moments[1] * s.beta2).addcmul_(grad, grad, value=1 - s.beta2)


def _direction(value: Tensor, moments: Any, step: Tensor, s: Settings) -> Tensor:
    first, second = moments
    if s.bias_correction:
        first, second = (
            first / one_minus_power(s.beta1, step),
            second / one_minus_power(s.beta2, step),
        )
    return first / ((second + s.inner_eps).sqrt() + s.eps) + value * s.weight_decay


def check_ratios(bounds: Any) -> dict[str, float]:
    """As settings."""
    least, most = map(float, bounds)
    require(0 <= least <= most, "trust_bounds must be two rising numbers from 0 up, not ", bounds)
    return {"min_ratio": least, "max_ratio": most}


_MOMENTS = Moment("exp_avg", True), Moment("exp_avg_sq", False)
OPERATORS = Operators(Rule("lamb", _MOMENTS, Settings, _advance, _direction))


class LambBuilder(OpBuilder):
    NAME = "lamb"
    sources = ("cpu/kernel.cpp",)
    operators = tuple(OPERATORS)


def lamb_(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor],
    *,
    compensations: Sequence[Tensor] = (),
    lr: float | Tensor = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-6,
    eps_inside_sqrt: bool = False,
    weight_decay: float = 0.0,
    trust_bounds: tuple[float, float] = (0.0, math.inf),
    maximize: bool = False,
    bias_correction: bool = True,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> Tensor:
    """One LAMB step, under `adam_`'s rules. It returns each tensor's trust ratio.

    That is the parameter's norm over its update's, within `trust_bounds`, or 1 if either is zero.
    """
    lists = (params, grads, exp_avgs, exp_avg_sqs, compensations, (), steps)
    settings = {"lr": lr, **check_betas(betas), **check_ratios(trust_bounds)}
    settings |= {"eps": eps * (not eps_inside_sqrt), "inner_eps": eps * eps_inside_sqrt}
    settings |= {
        "weight_decay": weight_decay,
        "maximize": maximize,
        "bias_correction": bias_correction,
    }
    update = Update(OPERATORS, lists, settings, grad_scale=grad_scale, found_inf=found_inf)
    update.run()
    return update.trust_ratios()
