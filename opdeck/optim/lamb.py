"""LAMB on the fused kernel."""

import math

from torch import Tensor
from torch.optim.optimizer import ParamsT

from opdeck.ops._common.optimizers.update import check_betas
from opdeck.ops.lamb.functions import check_ratios
from opdeck.ops.lamb.operators import OPERATORS

from .fused import FusedOptimizer, require_not_negative
from .state import Group


class FusedLamb(FusedOptimizer):
    """LAMB (You et al., 2020): AdamW's update, scaled for each tensor to `lr` times that tensor's
    norm. `trust_bounds` limit the factor. The other keyword options are `FusedAdam`'s."""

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
        self._settings(defaults)
        super().__init__(params, {**defaults, "maximize": maximize})
        self._set_options(compensated, state_bits)

    def _settings(self, group: Group) -> Group:
        checked = {
            **check_betas(group["betas"]),
            **check_ratios(group["trust_bounds"]),
        }
        return {**group, **checked, "inner_eps": 0.0}
