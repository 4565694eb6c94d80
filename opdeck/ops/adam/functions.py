"""Adam's public function."""

from collections.abc import Sequence

from torch import Tensor

from opdeck.ops._common.optimizers.update import Update, check_betas

from .operators import OPERATORS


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
