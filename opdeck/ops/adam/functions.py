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
    """One Adam step in place, for lists of tensors on one device.

    `lr`, `betas`, `eps`, `weight_decay`, `decoupled_weight_decay` and `maximize` are as in
    `torch.optim.Adam`. Every argument is checked before anything is written.

    Args:
        params: The parameters, in any float dtypes.
        grads: Their gradients, in any float dtypes. They are not written.
        exp_avgs: The first moments, in the parameter's dtype or fp32.
        exp_avg_sqs: The second moments, in the same dtype.
        steps: One fp32 value for each parameter: its steps so far. The call adds one.
        max_exp_avg_sqs: The largest second moments so far, for AMSGrad.
        compensations: The parameters' rounding errors, for Kahan summation. Start them at zero, in
            the parameter's dtype.
        bias_correction: Whether the moments are corrected for their start at zero.
        grad_scale: A loss scale, by which the gradients are divided as they are read.
        found_inf: The step is skipped unless this is zero.
    """
    lists = (params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, compensations, (), steps)
    settings = {"lr": lr, **check_betas(betas), "eps": eps, "weight_decay": weight_decay}
    settings |= {"decoupled": decoupled_weight_decay, "maximize": maximize}
    settings["bias_correction"] = bias_correction
    Update(OPERATORS, lists, settings, grad_scale=grad_scale, found_inf=found_inf).run()
