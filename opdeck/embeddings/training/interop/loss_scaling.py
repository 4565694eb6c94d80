"""Marks the backward passes that start from a scaled loss.

A gradient does not show that it is scaled, and `GradScaler` has no hook. So its `scale` is wrapped,
once a program has tables that step in the backward pass.
"""

import functools
import importlib
from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck._utils.import_hook import when_imported
from opdeck._utils.torch_internals import disable_dynamo
from opdeck.embeddings.training.backward_pass import current_pass

_FSDP_SCALER = "torch.distributed.fsdp.sharded_grad_scaler"


def watch_loss_scalers() -> None:
    _wrap(torch.amp.GradScaler)
    when_imported(
        _FSDP_SCALER, lambda: _wrap(importlib.import_module(_FSDP_SCALER).ShardedGradScaler)
    )


def _wrap(kind: type[torch.amp.GradScaler]) -> None:
    stock = kind.scale

    @functools.wraps(stock)
    def scale(self: torch.amp.GradScaler, outputs: Tensor) -> object:
        scaled = stock(self, outputs)
        if not self.is_enabled():
            return scaled
        mark = disable_dynamo(mark_as_scaled) if torch.compiler.is_compiling() else mark_as_scaled
        return mark(scaled, "GradScaler")

    kind.scale = scale  # type: ignore[assignment, method-assign]


def mark_as_scaled(losses: object, scaler: str) -> object:
    """A pass through one of these losses steps no table. An iterator is marked as it is read."""
    if isinstance(losses, Tensor) and losses.requires_grad:

        @torch.utils.hooks.unserializable_hook
        def refuse_the_pass(grad: Tensor) -> None:
            current_pass().refusal = scaling_refusal(scaler)

        losses.register_hook(refuse_the_pass)
    elif isinstance(losses, (list, tuple)):
        for loss in losses:
            mark_as_scaled(loss, scaler)
    elif isinstance(losses, Iterator):
        return (mark_as_scaled(loss, scaler) for loss in losses)
    return losses


def scaling_refusal(scaler: str) -> str:
    return (
        "embedding tables with an optimizer of their own step when the backward pass ends, "
        f"before {scaler} unscales the gradients or skips the step. No row has changed. "
        "Use optimizer=None with one of torch's optimizers, or bfloat16 with no scaler"
    )
