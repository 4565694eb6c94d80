"""Tells `Trainer` that a split model's ranks share their batches, and must all take part in a save.

Its checkpoints are the ordinary unsplit ones, so they resume on any number of ranks.
It also refuses a quantized model that has nothing worth training.
"""

from functools import partial
from typing import Any

from opdeck.integrations.accelerate import serve_split_model
from opdeck.integrations.wrapping import attributes, group_of, wrap

from .trainable import CheckTrainable, is_quantized, require_trainable


def install() -> None:
    from transformers.trainer import Trainer

    ours = {
        "__init__": _init,
        "create_accelerator_and_postprocess": _create_accelerator,
        "get_tp_size": _get_tp_size,
        "save_model": _save_model,
        "_save_optimizer_and_scheduler": _save_optimizer,
    }
    if all(hasattr(Trainer, name) for name in ours):
        wrap(Trainer, **ours)


def _init(stock: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """It refuses at once where it can only be meant to train, and otherwise as training begins."""
    from transformers.trainer import Trainer

    stock(trainer, *args, **kwargs)
    if not is_quantized(trainer.model):
        return
    only_trains = trainer.train_dataset is not None and trainer.eval_dataset is None
    if only_trains and type(trainer) is Trainer:  # a subclass may yet add weights of its own
        require_trainable(trainer.model, trainer.optimizer)
    trainer.add_callback(CheckTrainable)


def _create_accelerator(stock: Any, trainer: Any) -> None:
    stock(trainer)
    serve_split_model(trainer.accelerator, getattr(trainer, "model", None))


def _get_tp_size(stock: Any, trainer: Any) -> int:
    team = vars(trainer.accelerator).get("_opdeck_team")
    return stock(trainer) if team is None else team.size


def _save_model(stock: Any, trainer: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    if group_of(model := trainer.model) is None:
        return stock(trainer, output_dir, *args, **kwargs)
    from opdeck.parallel.training.full_state import full_state_dict

    if hasattr(model, "save_pretrained"):
        if not trainer.args.should_save:
            model.save_pretrained(output_dir or trainer.args.output_dir, is_main_process=False)
        return stock(trainer, output_dir, *args, **kwargs)
    with attributes(trainer, _save=partial(trainer._save, state_dict=full_state_dict(model))):
        return stock(trainer, output_dir, *args, **kwargs)


def _save_optimizer(stock: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    if group_of(trainer.model) is None:
        return stock(trainer, *args, **kwargs)
    from opdeck.parallel.training.full_state import giving_full_state

    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    with giving_full_state(optimizer, keeps=trainer.args.should_save):
        if not trainer.args.should_save:
            optimizer.state_dict()
        stock(trainer, *args, **kwargs)
