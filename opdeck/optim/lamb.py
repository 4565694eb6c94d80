"""LAMB on the fused kernel."""

import math

from torch import Tensor
from torch.optim.optimizer import ParamsT

from opdeck.ops._common.optimizers.update import check_betas
from opdeck.ops.lamb.functions import check_trust_bounds
from opdeck.ops.lamb.operators import OPERATORS

from .fused import FusedOptimizer, require_not_negative
from .state import Group


class FusedLamb(FusedOptimizer):
    """LAMB (You et al., 2020): AdamW's update, scaled for each tensor by a trust ratio.

    The trust ratio is the parameter's norm over its update's. For a DTensor these are the norms of
    the whole tensor. `maximize`, `compensated` and `state_bits` are as in `FusedAdam`.

    Args:
        trust_bounds: The range to which the trust ratio is clamped.
        bias_correction: Whether the moments are corrected for their start at zero.
    """

    _operators = OPERATORS

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        trust_bounds: tuple[float, float] = (0.0, math.inf),
        bias_correction: bool = True,
        maximize: bool = False,
        compensated: bool = False,
        state_bits: int = 32,
    ) -> None:
        require_not_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"trust_bounds": trust_bounds, "bias_correction": bias_correction}
        self._settings(defaults)  # raises if they are invalid
        super().__init__(params, {**defaults, "maximize": maximize})
        self._set_options(compensated, state_bits)

    def _settings(self, group: Group) -> Group:
        checked = check_betas(group["betas"]) | check_trust_bounds(group["trust_bounds"])
        return {**group, **checked, "inner_eps": 0.0}
