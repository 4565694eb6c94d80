"""DeepSpeed's `fused_lion`, `cpu_lion`, `cpu_adagrad` and `fused_lamb` extensions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opdeck.ops.adagrad import adagrad_
from opdeck.ops.lamb import lamb_
from opdeck.ops.lion import lion_

from .fused_adam import steps_before

__all__ = [
    "adagrad_update",
    "create_adagrad",
    "create_lion",
    "destroy_adagrad",
    "destroy_lion",
    "lamb",
    "lion_update",
    "multi_tensor_lion",
]


def _keep_nothing(optimizer_id: int, *settings: float, **named: float) -> int:
    """Does nothing, since every setting is passed again with each step."""
    return 0


create_lion = destroy_lion = create_adagrad = destroy_adagrad = _keep_nothing


def multi_tensor_lion(
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    step: int,
    weight_decay: float,
) -> None:
    if len(tensor_lists) != 3:
        raise ValueError("tensor_lists must be gradients, parameters and the moment")
    grads, params, exp_avgs = tensor_lists
    steps = steps_before(step, params)
    lion_(params, grads, exp_avgs, steps, lr=lr, betas=(beta1, beta2), weight_decay=weight_decay)


def lion_update(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    params: Tensor,
    grads: Tensor,
    exp_avg: Tensor,
) -> int:
    multi_tensor_lion(0, None, ([grads], [params], [exp_avg]), lr, beta1, beta2, step, weight_decay)
    return 0


def adagrad_update(
    optimizer_id: int,
    step: int,
    lr: float,
    epsilon: float,
    weight_decay: float,
    params: Tensor,
    grads: Tensor,
    exp_avg_sq: Tensor,
) -> int:
    steps = steps_before(step, [params])
    adagrad_([params], [grads], [exp_avg_sq], steps, lr=lr, eps=epsilon, weight_decay=weight_decay)
    return 0


def lamb(
    param: Tensor,
    copy: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    grad: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    max_coeff: float,
    min_coeff: float,
    eps: float,
    grad_scale: float,
    step: int,
    mode: int,
    bias_correction: int,
    decay: float,
) -> Tensor:
    """Returns the trust ratio. DeepSpeed applies bias correction to `lr`, not to the moments."""
    steps = steps_before(step, [param])
    if copy.numel() not in (0, param.numel()):
        raise ValueError(f"the copy must be empty or hold {param.numel()} values")
    ratio = lamb_(
        [param],
        [grad.view(param.shape)],
        [exp_avg],
        [exp_avg_sq],
        steps,
        lr=lr * math.sqrt(1 - beta2**step) / (1 - beta1**step) if bias_correction else lr,
        betas=(beta1, beta2),
        eps=eps,
        eps_inside_sqrt=mode == 0,
        weight_decay=decay,
        trust_bounds=(min_coeff, max_coeff),
        bias_correction=False,
        grad_scale=torch.full((), float(grad_scale), dtype=torch.float32, device=param.device),
    )
    if copy.numel():
        copy.detach().copy_(param.detach().view(copy.shape))
    return ratio
