"""torch's Adam and AdamW on the fused kernel."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from opdeck.ops._common.optimizers.update import check_betas
from opdeck.ops.adam.operators import OPERATORS

from .fused import FusedOptimizer, refuse_differentiable
from .state import Group


class FusedAdam(FusedOptimizer, torch.optim.Adam):
    """`torch.optim.Adam`, with one kernel call for each parameter group, device and dtype.

    It takes torch's arguments, and loads and saves torch's state dicts. The arithmetic is fp32, and
    each result is rounded once. Complex parameters are updated as pairs of real values, and float64
    ones by plain torch operators. A parameter is updated through copies unless it, its gradient and
    its state share one dense layout.

    Step counts are fp32 tensors on the parameter's device, as with torch's `fused=True`, so they
    stop growing at 2**24. With 8-bit moments they then cycle through the last 0.4% of that range.

    On a device with none of opdeck's kernels, it uses torch's own fused step if that passes a trial
    and the tensors are contiguous and of one dtype. Otherwise fp32 tensors use torch's `foreach`
    operators. Loss scaling in the step, a tensor as `lr`, compensation and 8-bit moments update one
    tensor at a time there.

    Args:
        lr: The learning rate. A tensor on the parameters' device is read by the kernel, so a
            captured graph sees it change. Tensors as `betas` are read on the host.
        foreach: Kept in the state dict, and otherwise ignored. So is `capturable`.
        differentiable: Must be false.
        fused: The kernel runs either way. With `fused=True`, or with any fp16 parameter, it also
            unscales the gradients for a `GradScaler` and skips the step after an overflow, so that
            the host does not wait for the device.
        compensated: Keep each bf16 or fp16 parameter's rounding error, and add it back in the next
            step. The moments of such a parameter are then fp32, since bf16 moments stall in the
            same way. The state gains a `"compensation"` tensor, which torch's optimizers ignore.
        state_bits: 8 stores each moment in one byte, with stochastic rounding. The state then has
            `<moment>_codes` and `offsets`, which torch's optimizers cannot read. Complex parameters
            are not supported.

    `compensated` and `state_bits` can also be set for one group. Loading a state dict that does not
    name them leaves them as they are.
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
    """`torch.optim.AdamW`, with the kernel and the options of `FusedAdam`."""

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
