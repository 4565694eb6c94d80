"""torch's Adam and AdamW on the fused kernel."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from opdeck.ops._common.optimizers.update import check_betas
from opdeck.ops.adam.operators import OPERATORS

from .fused import FusedOptimizer, refuse_differentiable
from .state import Group


class FusedAdam(FusedOptimizer, torch.optim.Adam):
    """`torch.optim.Adam`, with one kernel call for each group, device and dtype.

    `compensated=True`, here or in a group, keeps what rounding takes from each bf16 or fp16
    parameter and adds it back in the next step. Those parameters' moments are then fp32.
    `foreach` and `capturable` are kept for state dicts and change nothing.
    `state_bits=8` keeps the moments in 8 bits.
    """

    _operators = OPERATORS

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        compensated: bool = False,
        state_bits: int = 32,
    ) -> None:
        refuse_differentiable(differentiable)
        torch.optim.Adam.__init__(
            self,
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        self._set_options(compensated, state_bits)

    def _settings(self, group: Group) -> Group:
        own = {"decoupled": group["decoupled_weight_decay"], "bias_correction": True}
        return {**group, **check_betas(group["betas"]), **own}


class FusedAdamW(FusedAdam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with `FusedAdam`'s kernel and its options."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        compensated: bool = False,
        state_bits: int = 32,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            compensated=compensated,
            state_bits=state_bits,
        )
