"""Autograd formulas for the `_forward` operators."""

from typing import Any

import torch
from torch import Tensor

from . import reference
from ._builder import BIAS_GRAD, INPUT_GRAD, WEIGHT_GRAD

_norm_backward = torch.ops.opdeck.norm_backward.default


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *summands, weight, _, ctx.eps, ctx.rms = inputs
    mean, rstd = output[-2:]
    ctx.summands = len(summands)
    ctx.save_for_backward(summands[0] if ctx.summands == 1 else output[1], mean, rstd, weight)
    ctx.mark_non_differentiable(mean, rstd)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
    x, mean, rstd, weight = ctx.saved_tensors
    grad_sum = others[0] if ctx.summands == 2 else None
    if grad is None:
        return *[grad_sum] * ctx.summands, None, None, None, None

    *for_summands, for_weight, for_bias, _, _ = ctx.needs_input_grad
    wanted = INPUT_GRAD * any(for_summands) + WEIGHT_GRAD * for_weight + BIAS_GRAD * for_bias
    backward: Any = _norm_backward
    if torch.is_grad_enabled():  # create_graph: the statistics must be differentiable too
        _, mean, rstd = reference.statistics(x, ctx.eps, ctx.rms)
        backward = reference.norm_backward
    grad_x, grad_weight, grad_bias = backward(
        grad, grad_sum, x, mean, rstd, weight, wanted, ctx.rms
    )
    return (
        *(grad_x if needed else None for needed in for_summands),
        grad_weight if for_weight else None,
        grad_bias if for_bias else None,
        None,
        None,
    )


def register() -> None:
    for operator in ("norm_forward", "add_norm_forward"):
        torch.library.register_autograd(f"opdeck::{operator}", _backward, setup_context=_save)
