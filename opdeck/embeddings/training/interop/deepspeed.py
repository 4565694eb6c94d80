"""Tables that step themselves in a DeepSpeed engine, which has no hook that sees its model."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from opdeck._utils.import_hook import when_imported
from opdeck.embeddings.training.base import TrainableModule
from opdeck.embeddings.training.table_watcher import tables_frozen

from .loss_scaling import mark_as_scaled, scaling_refusal
from .replicas import OWN_COPIES

_ENGINE = "deepspeed.runtime.engine"
_FP16 = "DeepSpeed's fp16 mode"


def watch_deepspeed() -> None:
    when_imported(_ENGINE, lambda: _wrap(importlib.import_module(_ENGINE).DeepSpeedEngine))


def _wrap(kind: Any) -> None:
    kind.__init__ = _leaving_tables_alone(kind.__init__)
    for name in ("backward", "scale"):
        if hasattr(kind, name):
            setattr(kind, name, _marking_the_loss(getattr(kind, name)))


def _leaving_tables_alone(stock: Callable[..., None]) -> Callable[..., None]:
    """ZeRO copies each parameter that requires a gradient, and writes it back after every step."""

    @functools.wraps(stock)
    def __init__(engine: Any, args: object, model: nn.Module, *rest: Any, **named: Any) -> None:
        with tables_frozen(model):
            stock(engine, args, model, *rest, **named)
        for module in model.modules():
            if isinstance(module, TrainableModule) and (reason := _objection(engine, module)):
                module._refuse_steps(reason, engine)

    return __init__


def _objection(engine: Any, module: TrainableModule) -> str | None:
    if engine.fp16_enabled():  # a pipeline's early stages get scaled gradients, and see no loss
        return scaling_refusal(_FP16)
    if module._IS_REPLICATED and engine.dp_world_size > 1:
        return f"under DeepSpeed, {OWN_COPIES}"
    return None


def _marking_the_loss(stock: Callable[..., object]) -> Callable[..., object]:
    """For tables that feed the engine's model, and are no part of it."""

    @functools.wraps(stock)
    def method(engine: Any, loss: Tensor, *rest: Any, **named: Any) -> object:
        if engine.fp16_enabled():
            mark_as_scaled(loss, _FP16)
        return stock(engine, loss, *rest, **named)

    return method
