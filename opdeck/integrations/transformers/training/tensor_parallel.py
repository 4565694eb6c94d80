"""Tells `Trainer` that the ranks of a replica share their batches, and all take part in a save.

Its checkpoints are the ordinary unsharded ones, so they resume on any number of ranks. Each
function takes the original method, and only calls that if the model is not tensor-parallel.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from opdeck._utils.patching import Feature, require_feature
from opdeck.integrations.accelerate.replicas import REPLICAS, note_replicas
from opdeck.integrations.overrides import overriding
from opdeck.parallel.shards.state import group_of
from opdeck.parallel.training.full_state import full_state_dict, gathering_saved_state

if TYPE_CHECKING:
    from transformers import Trainer


def create_accelerator(original: Callable[["Trainer"], None], trainer: "Trainer") -> None:
    original(trainer)
    _note_replicas(trainer)


def run_loop(
    original: Callable[..., object], trainer: "Trainer", *args: Any, **kwargs: Any
) -> object:
    """The model may have been sharded after the accelerator was made, as by `model_init`."""
    _note_replicas(trainer)
    return original(trainer, *args, **kwargs)


def _note_replicas(trainer: "Trainer") -> None:
    model = getattr(trainer, "model", None)
    if model is not None and group_of(model) is not None:
        require_feature(Feature.TRAINER_ON_SHARDS)
        note_replicas(trainer.accelerator, model)


def get_tp_size(original: Callable[["Trainer"], int], trainer: "Trainer") -> int:
    replicas = REPLICAS.get(trainer.accelerator)
    return original(trainer) if replicas is None else replicas.tp_size


def save_model(
    original: Callable[..., None],
    trainer: "Trainer",
    output_dir: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Only one rank saves, but the others must send it their shards."""
    if group_of(model := trainer.model) is None:
        return original(trainer, output_dir, *args, **kwargs)
    if hasattr(model, "save_pretrained"):
        if not trainer.args.should_save:
            model.save_pretrained(output_dir or trainer.args.output_dir, is_main_process=False)
        return original(trainer, output_dir, *args, **kwargs)
    with overriding(trainer, _save=partial(trainer._save, state_dict=full_state_dict(model))):
        return original(trainer, output_dir, *args, **kwargs)


def save_optimizer(
    original: Callable[..., None], trainer: "Trainer", *args: Any, **kwargs: Any
) -> None:
    if group_of(trainer.model) is None:
        return original(trainer, *args, **kwargs)
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    with gathering_saved_state(optimizer, is_writer=trainer.args.should_save):
        if not trainer.args.should_save:
            optimizer.state_dict()
        original(trainer, *args, **kwargs)
