"""Marks the backward passes that start from a scaled loss.

A gradient does not show that it is scaled, and `GradScaler` has no hook.
"""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.amp import GradScaler

from opdeck._utils.torch_internals import disable_dynamo
from opdeck.embeddings.training.backward_pass import current_pass

Losses = Tensor | Iterable["Losses"]


def scale(stock: Callable[..., Losses], scaler: GradScaler, outputs: Losses) -> Losses:
    scaled = stock(scaler, outputs)
    if not scaler.is_enabled():
        return scaled
    mark = disable_dynamo(mark_as_scaled) if torch.compiler.is_compiling() else mark_as_scaled
    return mark(scaled, "GradScaler")


def mark_as_scaled(losses: Losses, scaler: str) -> Losses:
    """A pass through one of these losses steps no table. An iterator is marked as it is read."""
    if isinstance(losses, Tensor) and losses.requires_grad:

        @torch.utils.hooks.unserializable_hook
        def forbid_steps(grad: Tensor) -> None:
            current_pass().refusal = scaling_refusal(scaler)

        losses.register_hook(forbid_steps)
    elif isinstance(losses, (list, tuple)):
        for loss in losses:
            mark_as_scaled(loss, scaler)
    elif isinstance(losses, Iterator):
        return (mark_as_scaled(loss, scaler) for loss in losses)
    return losses


def scaling_refusal(scaler: str) -> str:
    return (
        "embedding tables with a fused optimizer are updated when the backward pass ends, "
        f"before {scaler} unscales the gradients or skips the step. No row has changed. "
        "Use optimizer=None with one of torch's optimizers, or bfloat16 with no scaler"
    )
