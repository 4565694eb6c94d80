"""The public function, and its parts for callers that check several updates before running one."""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from opdeck._torch_internals import below_autograd
from opdeck.op_builder.checks import require

from . import _operators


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
    lists = (params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, compensations, steps)
    Update(
        lists,
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        decoupled=decoupled_weight_decay,
        maximize=maximize,
        bias_correction=bias_correction,
        grad_scale=grad_scale,
        found_inf=found_inf,
    ).run()


class Update:
    """The arguments of one call. `lists` are in the operator's order.

    `packed` is the `(moments, steps)` of which all the state in `lists` is a view, if it is.
    """

    def __init__(
        self,
        lists: Sequence[Sequence[Tensor]],
        *,
        lr: float | Tensor,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        decoupled: bool,
        maximize: bool,
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
        bias_correction: bool = True,
        unscale_grads: bool = False,
        packed: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        self.lists, self.packed = lists, packed
        params = lists[0]
        self.device = device = params[0].device if params else torch.device("cpu")
        lr_scale: Tensor | None = None
        if isinstance(lr, Tensor) and (lr.device == device or not lr.is_cpu):
            lr_scale = lr  # read by the kernel: no wait, and a graph sees it change
            lr = 1.0
        self.scalars = [_as_scalar(t, device) for t in (lr_scale, grad_scale, found_inf)]
        self.numbers = _checked_numbers(lr, betas, eps, weight_decay)
        self.unscale_grads = unscale_grads and grad_scale is not None
        self.flags = (bool(decoupled), bool(maximize), bool(bias_correction), self.unscale_grads)

    def check(self) -> None:
        """Raise whatever `run` would, and change nothing."""
        if self.device.type == "cpu":
            # The kernel's own checks, stopped by `found_inf`, are much quicker than Python's.
            self._call([*self.scalars[:2], torch.ones((), dtype=torch.float32, device="cpu")])
        else:
            _operators.adam_.check(*self.lists, *self.scalars, *self.numbers, *self.flags)

    def run(self) -> None:
        self._call(self.scalars)
        if torch.compiler.is_compiling():  # the compiler counts writes itself
            return
        # Graphs save parameters and gradients. To do this for state too would take a tenth longer.
        increment_version(self.lists[0])
        if self.unscale_grads:
            increment_version(self.lists[1])

    def _call(self, scalars: Sequence[Tensor | None]) -> None:
        rest = (*scalars, *self.numbers, *self.flags)
        try:
            # Below autograd, its fallback is spared a walk through every tensor.
            skips = nullcontext if torch.compiler.is_compiling() else below_autograd
            with torch.no_grad(), skips():
                if self.packed:
                    _operators.packed_adam_(*self.lists[:2], *self.packed, *rest)
                elif any(len(tensors) for tensors in self.lists):
                    _operators.adam_(*self.lists, *rest)
        except NotImplementedError:  # the dispatcher's word for a sparse tensor, among others
            _operators.adam_._check(*self.lists, *rest)
            raise


def _as_scalar(value: Tensor | None, device: torch.device) -> Tensor | None:
    if value is None:
        return None
    # A copy to the host must have finished before a CPU kernel reads it.
    return value.detach().to(device, torch.float32, non_blocking=device.type != "cpu")


def _checked_numbers(
    lr: float | Tensor, betas: tuple[float, float], eps: float, weight_decay: float
) -> tuple[float, ...]:
    beta1, beta2 = betas
    numbers = lr, beta1, beta2, eps, weight_decay = tuple(
        float(number) for number in (lr, beta1, beta2, eps, weight_decay)
    )
    require(0 <= beta1 < 1 and 0 <= beta2 < 1, "betas must lie in [0, 1), not ", (beta1, beta2))
    # A schedule that ends at zero can round to just below it, so a negative rate is let through.
    for name, number in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
        require(-math.inf < number < math.inf, name, " must be finite, not ", number)
    return numbers
