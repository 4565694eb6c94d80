"""Lion (Chen et al., 2023) for many tensors in one pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder
from opdeck.ops._optimizers.operators import Operators
from opdeck.ops._optimizers.rule import Moment, Rule
from opdeck.ops._optimizers.update import Update, check_betas

__all__ = ["LionBuilder", "lion_"]


class Settings(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    weight_decay: float
    maximize: bool


def _advance(value: Any, grad: Any, moments: Any, rate: Any, step: Tensor, s: Settings) -> Any:
    blend, moment = (moments[0] * beta + grad * (1 - beta) for beta in (s.beta1, s.beta2))
    sign = torch.where(blend.isnan(), blend, blend.sign())
    return value * (1 - rate * s.weight_decay) - rate * sign, moment


OPERATORS = Operators(Rule("lion", (Moment("exp_avg", True),), Settings, _advance))


class LionBuilder(OpBuilder):
    NAME = "lion"
    sources = ("cpu/kernel.cpp",)
    operators = tuple(OPERATORS)


def lion_(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    steps: Sequence[Tensor],
    *,
    compensations: Sequence[Tensor] = (),
    lr: float | Tensor = 1e-4,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float = 0.0,
    maximize: bool = False,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """One Lion step, under `adam_`'s rules. The decay is decoupled, and zero has no sign."""
    lists = (params, grads, exp_avgs, compensations, (), steps)
    settings = {"lr": lr, **check_betas(betas), "weight_decay": weight_decay, "maximize": maximize}
    Update(OPERATORS, lists, settings, grad_scale=grad_scale, found_inf=found_inf).run()
