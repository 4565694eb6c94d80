"""What tensor parallelism must know of transformers' models. It does not import transformers."""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opdeck._utils.tensors import is_dtensor
from opdeck._utils.torch_internals import Kwargs
from opdeck.parallel.extension import CallConventions, TensorParallelExtension
from opdeck.parallel.layers.cross_entropy import vocab_parallel_cross_entropy
from opdeck.parallel.pickling import TensorParallelPart
from opdeck.parallel.ranks.group import TensorParallelGroup

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class _Conventions(CallConventions):
    checkpoint_attribute = "_gradient_checkpointing_func"

    def harmless_arguments(self, model: nn.Module, method: str) -> tuple[str, ...]:
        if method == "generate":
            return ("return_dict_in_generate", "output_scores", "output_logits")
        feeds_labels = getattr(getattr(model, "config", None), "is_encoder_decoder", True)
        if feeds_labels or model.training or torch.is_grad_enabled():
            return ("return_dict", "output_hidden_states")
        return ("return_dict", "output_hidden_states", "labels")

    def compared_parts(self, name: str, value: object) -> Mapping[str, object] | None:
        if hasattr(value, "get_seq_length"):  # a cache, which holds this rank's heads
            return {f"the length of {name}": value.get_seq_length()}
        if hasattr(value, "get_generation_mode"):  # a GenerationConfig
            return {f"{name}.{key}": setting for key, setting in vars(value).items()}
        return None

    def computes_loss(self, kwargs: Kwargs) -> bool:
        return kwargs.get("labels") is not None

    def replicated_keys(self, output: Mapping[str, object]) -> list[str]:
        """A `ModelOutput` keeps its values by head in tuples and caches, which are not watched."""
        return list(output) if hasattr(output, "to_tuple") else list(output)[:1]

    def generated_tokens(self, output: object) -> object:
        return getattr(output, "sequences", output)


class _Extension(TensorParallelExtension):
    conventions = _Conventions()

    def is_model(self, module: nn.Module) -> bool:
        return hasattr(type(module), "main_input_name")

    def adapt(self, model: nn.Module) -> None:
        for name, method in (
            ("_get_static_cache_init_shape", _UnknownCacheShape()),
            ("resize_token_embeddings", _RefusedResize()),
        ):
            if hasattr(model, name):
                setattr(model, name, method)

    def language_model_head(self, model: nn.Module) -> nn.Module | None:
        if "loss_function" not in inspect.unwrap(type(model).forward).__code__.co_names:
            return None
        if getattr(model.loss_function, "__name__", "") != "ForCausalLMLoss":
            return None
        return cast("PreTrainedModel", model).get_output_embeddings()

    def parallelize_loss(self, model: nn.Module, group: TensorParallelGroup) -> None:
        causal = cast("PreTrainedModel", model)
        causal.loss_function = _VocabParallelLoss(causal.loss_function, group)


class _UnknownCacheShape(TensorParallelPart, kind="transformers: unknown cache shape"):
    def __call__(self) -> None:
        """A static cache then takes the shape of the first keys, which are this rank's."""


class _RefusedResize(TensorParallelPart, kind="transformers: refused resize"):
    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "resize_token_embeddings needs the whole model, and this rank holds only its shards: "
            "call it before inject_model"
        )


class _VocabParallelLoss(TensorParallelPart, kind="transformers: causal loss"):
    """Stands for `ForCausalLMLoss`, to which it leaves whole logits."""

    def __init__(self, original: Callable[..., Tensor], group: TensorParallelGroup) -> None:
        self.original, self.group = original, group

    def _arguments(self) -> tuple[object, ...]:
        return self.original, self.group

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if not is_dtensor(logits):
            options = (num_items_in_batch, ignore_index, shift_labels)
            return self.original(logits, labels, vocab_size, *options, **kwargs)
        if shift_labels is None:
            shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
        losses = vocab_parallel_cross_entropy(logits, shift_labels, self.group, ignore_index)
        if num_items_in_batch is None:
            num_items_in_batch = (shift_labels != ignore_index).sum()
        return losses.sum() / torch.as_tensor(num_items_in_batch, device=losses.device)


extension = _Extension()
