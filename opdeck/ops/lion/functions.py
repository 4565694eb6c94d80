"""Lion's public function."""

from collections.abc import Sequence

from torch import Tensor

from opdeck.ops._common.optimizers.update import Update, check_betas

from .operators import OPERATORS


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
    """One Lion step in place, for lists of tensors on one device.

    The arguments are as in `adam_`. The weight decay is decoupled, and the sign of zero is zero.
    """
    lists = (params, grads, exp_avgs, compensations, (), steps)
    settings = {"lr": lr, **check_betas(betas), "weight_decay": weight_decay, "maximize": maximize}
    Update(OPERATORS, lists, settings, grad_scale=grad_scale, found_inf=found_inf).run()
