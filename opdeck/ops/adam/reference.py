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
    lists = (params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, compensations, steps)
    check_arguments(lists, (lr_scale, grad_scale, found_inf), unscale_grads)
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
    if moments.shape not in ((2, sum(sizes)), (3, sum(sizes))) or steps.shape != (len(params),):
        raise RuntimeError(
            f"opdeck: moments must have shape [2 or 3, {sum(sizes)}] and steps [{len(params)}], "
            f"not {list(moments.shape)} and {list(steps.shape)}"
        )
    first, second, *highest = (
        [part.view(param.shape) for part, param in zip(row.split(sizes), params, strict=True)]
        for row in moments
    )
    return first, second, highest[0] if highest else [], [], list(steps.unbind())


def _one_minus_power(beta: float, step: Tensor) -> Tensor:
    """`1 - beta**step`, which computed as written loses half of fp32's digits."""
    return -torch.expm1(step * math.log(beta)) if beta else torch.ones_like(step)


_LISTS = ("params", "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "compensations", "steps")
_MAY_BE_EMPTY = ("max_exp_avg_sqs", "compensations")
_SCALARS = ("lr_scale", "grad_scale", "found_inf")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_arguments(
    lists: Sequence[Tensors], scalars: Sequence[Tensor | None], unscale_grads: bool
) -> None:
    """Check the operator's seven lists and three optional tensors, given in its order."""
    params, _, exp_avgs, *_ = lists
    for name, tensors in zip(_LISTS, lists, strict=True):
        if len(tensors) != len(params) and (tensors or name not in _MAY_BE_EMPTY):
            raise RuntimeError(f"opdeck: {name} has {len(tensors)} tensors, not {len(params)}")
    if not params:
        return
    device = params[0].device
    counts = (torch.float32, torch.promote_types(params[0].dtype, torch.float32))
    for name, scalar in zip(_SCALARS, scalars, strict=True):
        if scalar is not None:
            _check(scalar, name, device, counts, None)
    writes_grads = unscale_grads and scalars[1] is not None
    for i, param in enumerate(params):
        own, moments = (param.dtype,), (exp_avgs[i].dtype,)
        dtypes = (_FLOATS, _FLOATS, (*own, torch.float32), moments, moments, own, counts)
        for name, tensors, allowed in zip(_LISTS, lists, dtypes, strict=True):
            if not tensors:
                continue
            tensor, label = tensors[i], f"{name}[{i}]"
            _check(tensor, label, device, allowed, None if name == "steps" else param.shape)
            if (name != "grads" or writes_grads) and _is_expanded(tensor):
                raise RuntimeError(f"opdeck: {label} is expanded, so it cannot be written in place")


def _check(
    tensor: Tensor,
    name: str,
    device: torch.device,
    dtypes: tuple[torch.dtype, ...],
    shape: torch.Size | None,
) -> None:
    if tensor.layout is not torch.strided:
        fault = f"must be dense, not {tensor.layout}"
    elif tensor.device != device:
        fault = f"must be on {device}, like the other tensors, not on {tensor.device}"
    elif tensor.dtype not in dtypes:
        fault = f"must have dtype {' or '.join(map(str, dict.fromkeys(dtypes)))}"
        fault += f", not {tensor.dtype}"
    elif shape is None and tensor.numel() != 1:
        fault = f"must hold one value, not {tensor.numel()}"
    elif shape is not None and tensor.shape != shape:
        fault = f"must have shape {list(shape)}, not {list(tensor.shape)}"
    else:
        return
    raise RuntimeError(f"opdeck: {name} {fault}")


def _is_expanded(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return any(size > 1 and stride == 0 for size, stride in pairs)
