"""LAMB's public function."""

import math
from collections.abc import Sequence

from torch import Tensor

from opdeck.op_builder.checks import require
from opdeck.ops._common.optimizers.update import Update, check_betas

from .operators import OPERATORS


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


def check_ratios(bounds: Sequence[float]) -> dict[str, float]:
    """As settings."""
    are_rising = len(bounds) == 2 and 0 <= bounds[0] <= bounds[1]
    require(are_rising, "trust_bounds must be two rising numbers from 0 up, not ", bounds)
    return {"min_ratio": float(bounds[0]), "max_ratio": float(bounds[1])}
