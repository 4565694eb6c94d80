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
    """One LAMB step in place, for lists of tensors on one device.

    The arguments are as in `adam_`, except for these.

    Args:
        eps_inside_sqrt: Add `eps` to the second moment, and not to its square root.
        trust_bounds: The range to which each trust ratio is clamped.

    Returns:
        Each tensor's trust ratio: the parameter's norm over its update's, or 1 if either is zero.
    """
    lists = (params, grads, exp_avgs, exp_avg_sqs, compensations, (), steps)
    settings = {"lr": lr, **check_betas(betas), **check_trust_bounds(trust_bounds)}
    settings["eps"], settings["inner_eps"] = (0.0, eps) if eps_inside_sqrt else (eps, 0.0)
    settings |= {
        "weight_decay": weight_decay,
        "maximize": maximize,
        "bias_correction": bias_correction,
    }
    update = Update(OPERATORS, lists, settings, grad_scale=grad_scale, found_inf=found_inf)
    update.run()
    return update.trust_ratios()


def check_trust_bounds(bounds: Sequence[float]) -> dict[str, float]:
    """Check the bounds, and return them under their names in the rule's settings."""
    are_rising = len(bounds) == 2 and 0 <= bounds[0] <= bounds[1]
    require(are_rising, "trust_bounds must be two rising numbers from 0 up, not ", bounds)
    return {"min_ratio": float(bounds[0]), "max_ratio": float(bounds[1])}
