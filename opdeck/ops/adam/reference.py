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
from typing import Any

import torch
from torch import Tensor

Tensors = Sequence[Tensor]


def adam_(
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    max_exp_avg_sqs: Tensors,
    compensations: Tensors,
    steps: Tensors,
    lr_scale: Tensor | None,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: bool,
    maximize: bool,
    bias_correction: bool,
    unscale_grads: bool,
) -> None:
    skip = None if found_inf is None else found_inf.reshape(()) != 0

    def write(target: Tensor, value: Tensor) -> None:
        target.copy_(value if skip is None else torch.where(skip, target, value))

    for i, param in enumerate(params):
        wide = torch.promote_types(param.dtype, torch.float32)
        value = param.to(wide) + compensations[i] if compensations else param.to(wide)
        rate = lr if lr_scale is None else lr * lr_scale.reshape(()).to(wide)
        grad = grads[i].to(wide)
        if grad_scale is not None:
            grad = grad / grad_scale.reshape(())
            if unscale_grads:
                write(grads[i], grad)
        if maximize:
            grad = -grad
        if weight_decay and decoupled:
            value = value * (1 - rate * weight_decay)
        elif weight_decay:
            grad = grad.add(value, alpha=weight_decay)

        first = exp_avgs[i].to(wide).lerp(grad, 1 - beta1)
        second = (exp_avg_sqs[i].to(wide) * beta2).addcmul_(grad, grad, value=1 - beta2)
        write(exp_avgs[i], first)
        write(exp_avg_sqs[i], second)
        if max_exp_avg_sqs:
            second = torch.maximum(max_exp_avg_sqs[i].to(wide), second)
            write(max_exp_avg_sqs[i], second)

        step = steps[i].reshape(()).to(wide) + 1
        write(steps[i], step)
        deviation = second.sqrt()
        if bias_correction:
            rate = rate / _one_minus_power(beta1, step)
            deviation /= _one_minus_power(beta2, step).sqrt()
        value = value - rate * first / deviation.add_(eps)
        write(param, value)
        if compensations:
            write(compensations[i], (value - param).nan_to_num_(0.0, 0.0, 0.0))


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
