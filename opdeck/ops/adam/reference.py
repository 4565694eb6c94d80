"""Adam in plain torch. No value is read on the host, so a device never has to be waited for.

The lists run in parallel, `params` is never empty, and one call may mix dtypes and layouts:

- `grads` have any float dtype. They are written only under `unscale_grads`.
- `exp_avgs`, `exp_avg_sqs` and `max_exp_avg_sqs` (empty without AMSGrad) share a dtype, which is
  the parameter's or fp32.
- `compensations` (or an empty list) hold what rounding took from each parameter, in its dtype.
- `steps` hold one fp32 value each, the count of steps so far. The call adds one.

`lr_scale`, `grad_scale` and `found_inf` hold one fp32 value each. The rate is `lr * lr_scale`,
gradients are divided by `grad_scale`, and a `found_inf` other than zero leaves everything as it is.
Every argument is checked before anything is written.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdeck._bits import as_stored

Tensors = Sequence[Tensor]


class Options(NamedTuple):
    """The arguments with which both operators end."""

    lr_scale: Tensor | None = None
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None
    lr: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled: bool = False
    maximize: bool = False
    bias_correction: bool = True
    unscale_grads: bool = False


def adam_(*args: Any) -> None:
    params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, compensations, steps, *rest = args
    o = Options(*rest)
    skip = None if o.found_inf is None else o.found_inf.reshape(()) != 0

    def write(target: Tensor, value: Tensor) -> None:
        target.copy_(value if skip is None else torch.where(skip, target, value.to(target.dtype)))

    for i, param in enumerate(params):
        wide = torch.promote_types(param.dtype, torch.float32)
        value = param.to(wide) + compensations[i] if compensations else param.to(wide)
        rate = o.lr if o.lr_scale is None else o.lr * o.lr_scale.reshape(()).to(wide)
        grad = grads[i].to(wide)
        if o.grad_scale is not None:
            grad = grad / o.grad_scale.reshape(())
            if o.unscale_grads:
                write(grads[i], grad)
        if o.maximize:
            grad = -grad
        if o.weight_decay and o.decoupled:
            value = value * (1 - rate * o.weight_decay)
        elif o.weight_decay:
            grad = grad.add(value, alpha=o.weight_decay)

        first = exp_avgs[i].to(wide).lerp(grad, 1 - o.beta1)
        second = (exp_avg_sqs[i].to(wide) * o.beta2).addcmul_(grad, grad, value=1 - o.beta2)
        write(exp_avgs[i], first)
        write(exp_avg_sqs[i], second)
        if max_exp_avg_sqs:
            highest = max_exp_avg_sqs[i].to(wide)  # XLA's maximum may pass over a NaN
            second = torch.where((highest > second) | highest.isnan(), highest, second)
            write(max_exp_avg_sqs[i], second)

        step = steps[i].reshape(()).to(wide) + 1
        write(steps[i], step)
        deviation = second.sqrt()
        if o.bias_correction:
            rate = rate / _one_minus_power(o.beta1, step)
            deviation /= _one_minus_power(o.beta2, step).sqrt()
        value = value - rate * first / deviation.add_(o.eps)
        write(param, value)
        if compensations:
            write(compensations[i], (value - as_stored(param)).nan_to_num_(0.0, 0.0, 0.0))


def packed_adam_(
    params: Tensors, grads: Tensors, moments: Tensor, steps: Tensor, *options: Any
) -> None:
    adam_(params, grads, *unpack(params, moments, steps), *options)


def unpack(params: Tensors, moments: Tensor, steps: Tensor) -> tuple[Any, ...]:
    """Packed state as `adam_`'s five lists, which are views of it.

    `moments` has a row for each of the two or three moments, in which the parameters' values lie
    end to end. `steps` has one value for each parameter.
    """
    sizes = [param.numel() for param in params]
    first, second, *highest = (
        [part.view(param.shape) for part, param in zip(row.split(sizes), params, strict=True)]
        for row in moments
    )
    return first, second, highest[0] if highest else [], [], list(steps.unbind())


def _one_minus_power(beta: float, step: Tensor) -> Tensor:
    """`1 - beta**step`, which computed as written loses half of fp32's digits."""
    return -torch.expm1(step * math.log(beta)) if beta else torch.ones_like(step)
