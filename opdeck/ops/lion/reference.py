"""Lion's rule in plain torch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdeck.ops._common.optimizers.rule import Moment, Rule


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


RULE = Rule("lion", (Moment("exp_avg", True),), Settings, _advance)
