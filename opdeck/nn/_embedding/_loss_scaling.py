"""Marks the backward passes that start from a scaled loss.

A gradient does not show that it is scaled, and `GradScaler` has no hook. So its `scale` is wrapped,
once a program has tables that step in the backward pass.
"""

import functools
import importlib
from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck._import_hook import when_imported
from opdeck._torch_internals import disable_dynamo

from ._backward_pass import current_pass

_FSDP_SCALER = "torch.distributed.fsdp.sharded_grad_scaler"


@functools.cache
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
        return (disable_dynamo(_marked) if torch.compiler.is_compiling() else _marked)(scaled)

    kind.scale = scale  # type: ignore[assignment, method-assign]


def _marked(scaled: object) -> object:
    if isinstance(scaled, Tensor) and scaled.requires_grad:
        scaled.register_hook(_mark_the_pass)
    elif isinstance(scaled, (list, tuple)):
        for each in scaled:
            _marked(each)
    elif isinstance(scaled, Iterator):
        return map(_marked, scaled)
    return scaled


@torch.utils.hooks.unserializable_hook
def _mark_the_pass(grad: Tensor) -> None:
    current_pass().is_scaled = True
