"""Makes `Trainer` refuse a quantized model in which only norms and the like could train."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from transformers.pytorch_utils import Conv1D
from transformers.trainer import Trainer
from transformers.trainer_callback import TrainerCallback

from opdeck._utils.patching import Feature, require_feature
from opdeck.embeddings.serving.bag import QuantizedEmbeddingBag
from opdeck.integrations.transformers.attachment import attach
from opdeck.nn.layers import is_quantized

_LIBRARIES = ("torch.", "transformers", "opdeck.")  # remote code is in transformers_modules


def init_trainer(
    original: Callable[..., None], trainer: Trainer, *args: Any, **kwargs: Any
) -> None:
    """Raises early if the trainer has only a training set. Otherwise `train` does the check."""
    original(trainer, *args, **kwargs)
    if not _has_quantized_layers(trainer.model):
        return
    require_feature(Feature.TRAINER_ON_QUANTIZED)
    attach(trainer.model)  # so that it resumes, even if its layers were quantized by hand
    only_trains = trainer.train_dataset is not None and trainer.eval_dataset is None
    if only_trains and type(trainer) is Trainer:  # a subclass may yet add weights of its own
        _require_trainable(trainer.model, trainer.optimizer)


def train(original: Callable[..., object], trainer: Trainer, *args: Any, **kwargs: Any) -> object:
    """The model may have been quantized after the trainer was made, as by `model_init`."""
    if _has_quantized_layers(trainer.model):
        trainer.remove_callback(_CheckTrainable)  # that of an earlier call
        trainer.add_callback(_CheckTrainable)
    return original(trainer, *args, **kwargs)


class _CheckTrainable(TrainerCallback):
    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        _require_trainable(kwargs["model"], kwargs["optimizer"])


def _has_quantized_layers(model: nn.Module) -> bool:
    return any(is_quantized(m) or isinstance(m, QuantizedEmbeddingBag) for m in model.modules())


def _require_trainable(model: nn.Module, optimizer: Optimizer | None) -> None:
    if not _has_quantized_layers(model) or any(map(_has_something_to_train, model.modules())):
        return
    if optimizer is not None and _trains_outside(model, optimizer):
        return
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    share = trainable / max(sum(weight.numel() for weight in model.parameters()), 1)
    if share > 0.5:  # a convolutional or recurrent model, of which little is quantized
        return
    raise ValueError(
        "Trainer cannot fine-tune a purely quantized model: its quantized weights are frozen, so "
        f"only {share:.1%} of it, such as norms and biases, would train. Attach an adapter with "
        "peft, add a new head, leave some layers in float with exclude=, or call "
        "opdeck.dequantize_model. Only to evaluate it, give Trainer no train_dataset."
    )


def _trains_outside(model: nn.Module, optimizer: Optimizer) -> bool:
    """A head may belong to the loss, as in sentence-transformers' `SoftmaxLoss`."""
    own = set(model.parameters())
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return any(weight.requires_grad and weight.dim() > 1 for weight in weights if weight not in own)


def _has_something_to_train(module: nn.Module) -> bool:
    """Whether it has a trainable adapter, linear layer, token embedding or user-defined matrix."""
    adapters = (getattr(module, name, None) for name in _adapter_names(module))
    if any(_trains(adapter, min_dims=0) for adapter in adapters):
        return True
    if isinstance(module, (nn.Linear, Conv1D)) or hasattr(module, "has_gate"):  # or experts
        own = module.named_parameters(recurse=False)
        return any(weight.requires_grad and not name.endswith("bias") for name, weight in own)
    if _trains(_token_embeddings(module), min_dims=2):
        return True
    if type(module).__module__.startswith(_LIBRARIES):
        return False
    layers = (child for child in module.children() if type(child).__module__.startswith("torch.nn"))
    return any(_trains(each, min_dims=2, recurse=False) for each in (module, *layers))


def _adapter_names(module: nn.Module) -> tuple[str, ...]:
    return getattr(type(module), "adapter_layer_names", ())


def _token_embeddings(module: nn.Module) -> nn.Module | None:
    try:
        return module.get_input_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        return None


def _trains(module: object, min_dims: int, recurse: bool = True) -> bool:
    if not isinstance(module, nn.Module):
        return False
    weights = module.parameters(recurse)
    return any(weight.requires_grad and weight.dim() >= min_dims for weight in weights)
