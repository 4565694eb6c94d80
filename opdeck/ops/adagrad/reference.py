"""Adagrad's rule in plain torch."""

from typing import NamedTuple

from torch import Tensor

from opdeck.ops._common.optimizers.rule import Call, Moment, Rate, Rule, Tensors, TorchStep


class Settings(NamedTuple):
    lr: float
    lr_decay: float
    eps: float
    weight_decay: float
    maximize: bool


def _advance(
    value: Tensor, grad: Tensor, moments: Tensors, rate: Rate, step: Tensor, s: Settings
) -> Tensors:
    grad = grad.add(value, alpha=s.weight_decay) if s.weight_decay else grad
    total = moments[0].addcmul(grad, grad)
    return value - rate / (1 + (step - 1) * s.lr_decay) * grad / (total.sqrt() + s.eps), total


def _in_torch(call: Call) -> TorchStep:
    options = {name: value for name, value in call.settings._asdict().items() if name != "lr"}
    return TorchStep("aten::_fused_adagrad_", options)


RULE = Rule("adagrad", (Moment("sum", is_signed=False),), Settings, _advance, in_torch=_in_torch)
