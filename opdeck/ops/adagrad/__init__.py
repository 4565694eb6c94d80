"""Adagrad for many tensors in one pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from opdeck.op_builder import OpBuilder
from opdeck.ops._optimizers.operators import Operators
from opdeck.ops._optimizers.rule import Moment, Rule
from opdeck.ops._optimizers.update import Update

__all__ = ["AdagradBuilder", "adagrad_"]


class Settings(NamedTuple):
    lr: float
    lr_decay: float
    eps: float
    weight_decay: float
    maximize: bool


def _advance(value: Any, grad: Any, moments: Any, rate: Any, step: Tensor, s: Settings) -> Any:
    grad = grad.add(value, alpha=s.weight_decay) if s.weight_decay else grad
    total = moments[0].addcmul(grad, grad)
    return value - rate / (1 + (step - 1) * s.lr_decay) * grad / (total.sqrt() + s.eps), total


OPERATORS = Operators(Rule("adagrad", (Moment("sum", False),), Settings, _advance))


class AdagradBuilder(OpBuilder):
    NAME = "adagrad"
    sources = ("cpu/kernel.cpp",)
    operators = tuple(OPERATORS)


def adagrad_(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    sums: Sequence[Tensor],
    steps: Sequence[Tensor],
    *,
    compensations: Sequence[Tensor] = (),
    lr: float | Tensor = 1e-2,
    lr_decay: float = 0.0,
    eps: float = 1e-10,
    weight_decay: float = 0.0,
    maximize: bool = False,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """One step of `torch.optim.Adagrad`, under `adam_`'s rules."""
    lists = (params, grads, sums, compensations, (), steps)
    settings = {"lr": lr, "lr_decay": lr_decay, "eps": eps, "weight_decay": weight_decay}
    settings["maximize"] = maximize
    Update(OPERATORS, lists, settings, grad_scale=grad_scale, found_inf=found_inf).run()
