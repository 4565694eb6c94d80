"""Lion on the fused kernel."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from opdeck.ops._common.optimizers.update import check_betas
from opdeck.ops.lion.operators import OPERATORS

from .fused import FusedOptimizer, require_not_negative
from .state import Group


class FusedLion(FusedOptimizer):
    """Lion (Chen et al., 2023), which keeps one moment for each parameter.

    It moves each value by `lr`, against the sign of a blend of its gradient and that moment. The
    sign of zero is zero, and the weight decay is decoupled. The keyword options are as in
    `FusedAdam`.
    """

    _operators = OPERATORS

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        compensated: bool = False,
        state_bits: int = 32,
    ) -> None:
        require_not_negative(lr=lr, weight_decay=weight_decay)
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        self._settings(defaults)  # raises if they are invalid
        super().__init__(params, defaults)
        self._set_options(compensated, state_bits)

    def _settings(self, group: Group) -> Group:
        return {**group, **check_betas(group["betas"])}
