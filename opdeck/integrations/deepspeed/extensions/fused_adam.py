"""DeepSpeed's `fused_adam` extension."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opdeck.ops.adam import adam_

__all__ = ["multi_tensor_adam"]


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    *,
    divisor: Tensor | None = None,
) -> None:
    """Step number `step`, from 1. `mode` 1 is AdamW. As in DeepSpeed, `noop_flag` is not read."""
    if len(tensor_lists) != 4:
        raise ValueError("tensor_lists must be gradients, parameters and the two moments")
    grads, params, exp_avgs, exp_avg_sqs = tensor_lists
    adam_(
        params,
        grads,
        exp_avgs,
        exp_avg_sqs,
        steps_before(step, params),
        lr=lr,
        betas=(beta1, beta2),
        eps=epsilon,
        weight_decay=weight_decay,
        decoupled_weight_decay=bool(mode),
        bias_correction=bool(bias_correction),
        grad_scale=divisor,
    )


def steps_before(step: int, params: Sequence[Tensor]) -> Sequence[Tensor]:
    if step < 1:
        raise ValueError(f"steps are counted from 1, not {step}")
    device = params[0].device if params else "cpu"
    return torch.full((len(params),), float(step) - 1, dtype=torch.float32, device=device).unbind()
