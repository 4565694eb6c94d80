"""Adagrad's public function."""

from collections.abc import Sequence

from torch import Tensor

from opdeck.ops._common.optimizers.update import Update

from .operators import OPERATORS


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
    """One Adagrad step in place, for lists of tensors on one device.

    `sums` are the sums of squared gradients. The settings are those of `torch.optim.Adagrad`, and
    the other arguments are as in `adam_`.
    """
    lists = (params, grads, sums, compensations, (), steps)
    settings = {"lr": lr, "lr_decay": lr_decay, "eps": eps, "weight_decay": weight_decay}
    settings["maximize"] = maximize
    Update(OPERATORS, lists, settings, grad_scale=grad_scale, found_inf=found_inf).run()
