"""Lion's rule in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from opdeck.ops._common.optimizers.rule import Moment, Rate, Rule, Tensors


class Settings(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    weight_decay: float
    maximize: bool


def _advance(
    value: Tensor, grad: Tensor, moments: Tensors, rate: Rate, step: Tensor, s: Settings
) -> Tensors:
    blend, moment = (moments[0] * beta + grad * (1 - beta) for beta in (s.beta1, s.beta2))
    sign = torch.where(blend.isnan(), blend, blend.sign())
    return value * (1 - rate * s.weight_decay) - rate * sign, moment


RULE = Rule("lion", (Moment("exp_avg", is_signed=True),), Settings, _advance)
