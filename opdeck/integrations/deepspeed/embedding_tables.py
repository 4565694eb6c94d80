"""Patches for embedding tables with an optimizer of their own, inside a DeepSpeed engine."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from opdeck.embeddings.training.base import REPLICAS_DRIFT, TrainableModule
from opdeck.embeddings.training.interop.loss_scaling import mark_as_scaled, scaling_refusal
from opdeck.embeddings.training.table_watcher import tables_frozen

if TYPE_CHECKING:
    from argparse import Namespace

    from deepspeed import DeepSpeedEngine

_FP16 = "DeepSpeed's fp16 mode"


def initialize(
    stock: Callable[..., None],
    engine: "DeepSpeedEngine",
    args: "Namespace | None",
    model: nn.Module,
    *rest: Any,
    **kwargs: Any,
) -> None:
    """Hides the tables from ZeRO, which would copy them and overwrite them after every step."""
    import deepspeed

    modules = [module for module in model.modules() if isinstance(module, TrainableModule)]
    # There, ZeRO fails an assertion on an empty parameter between others.
    is_before_0_20 = (deepspeed.__version_major__, deepspeed.__version_minor__) < (0, 20)
    with tables_frozen(model, [module.updates for module in modules if is_before_0_20]):
        stock(engine, args, model, *rest, **kwargs)
    for module in modules:
        if reason := _reason_not_to_step(engine, module):
            module._refuse_steps(reason, engine)


def mark_loss(
    stock: Callable[..., Tensor], engine: "DeepSpeedEngine", loss: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Marks the loss as scaled, for tables that feed the engine's model from outside it."""
    if engine.fp16_enabled():
        mark_as_scaled(loss, _FP16)
    return stock(engine, loss, *args, **kwargs)


def _reason_not_to_step(engine: "DeepSpeedEngine", module: TrainableModule) -> str | None:
    if engine.fp16_enabled():  # a pipeline's early stages get scaled gradients, and see no loss
        return scaling_refusal(_FP16)
    if module._IS_REPLICATED and engine.dp_world_size > 1:
        return f"under DeepSpeed, {REPLICAS_DRIFT}"
    return None
