"""`save_pretrained` for a quantized or sharded model, or into a folder that opdeck saved."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers.base import HfQuantizer

from opdeck.integrations.overrides import overriding
from opdeck.integrations.transformers.attachment import (
    attach,
    has_our_config,
    has_our_quantizer,
    has_quantized_weights,
)
from opdeck.integrations.transformers.config import QuantizationConfig
from opdeck.integrations.transformers.folders import checksums
from opdeck.integrations.transformers.release import refusal
from opdeck.nn.state_dict import with_weights
from opdeck.parallel.shards.state import group_of
from opdeck.quantization.formats.gguf.parts import is_gguf_name

from .draft import described_as, replacing_model
from .encoding import Encoder
from .tensor_parallel import save_sharded_adapters, save_tensor_parallel


def save(
    stock: Callable[..., None], model: PreTrainedModel, folder: Path, options: dict[str, Any]
) -> None:
    """`stock` is transformers' own method, and `options` are its arguments after the folder."""
    # With a quantizer, transformers would ignore a `state_dict` that it is given.
    foreign = None if has_our_quantizer(model) else getattr(model, "hf_quantizer", None)
    group = group_of(model)
    if getattr(model, "_hf_peft_config_loaded", False):  # which saves only the adapters
        with overriding(model, hf_quantizer=foreign):
            if group:
                return save_sharded_adapters(stock, model, folder, options)
            return stock(model, folder, **options)
    if options.get("push_to_hub"):
        raise ValueError("save this model first, and then call its push_to_hub")
    if options.get("distributed_checkpoint"):
        raise ValueError(
            "distributed_checkpoint=True cannot save or replace a model of opdeck's: use "
            "opdeck.parallel.save_checkpoint"
        )
    if is_gguf_name(folder):
        message = f"save_pretrained makes {folder} a folder; opdeck.save_model writes a GGUF file"
        warnings.warn(message, stacklevel=1)
    if group:
        return save_tensor_parallel(stock, model, group, folder, options)
    if has_quantized_weights(model):
        return _save_quantized(stock, model, folder, options)
    if not model.should_save_on_this_rank(options.get("is_main_process", True)):
        return stock(model, folder, **options)  # it writes nothing, but may gather for another rank
    settings = None if has_our_config(model) else getattr(model.config, "quantization_config", None)
    with described_as(model, settings, foreign or _Encoded(options.get("state_dict"))):
        return _write(stock, model, folder, options)


def _save_quantized(
    stock: Callable[..., None], model: PreTrainedModel, folder: Path, options: dict[str, Any]
) -> None:
    if not options.get("is_main_process", True):
        return
    state = with_weights(options.get("state_dict") or model.state_dict())
    encoder = Encoder(model, state)
    tensors = encoder.encode({name: state[name] for name in encoder.names})
    settings = encoder.quantization_config()
    with described_as(model, settings, _Encoded(tensors)):
        _write(stock, model, folder, {**options, "save_original_format": False})  # already reverted
    model.config.quantization_config = settings  # if it is saved again, it must fit the files
    attach(model)  # so that even a model with weights placed by hand can read them back


def _write(
    stock: Callable[..., None], model: PreTrainedModel, folder: Path, options: dict[str, Any]
) -> None:
    try:
        with (
            replacing_model(folder, model.config, options.get("variant")) as draft,
            # Any rank may save a quantized model, which each holds whole.
            overriding(model, should_save_on_this_rank=bool),
        ):
            stock(model, draft.path, **options)
            if isinstance(model.hf_quantizer, _Encoded) and not model.hf_quantizer.was_asked:
                raise refusal("save_pretrained", "it never calls get_state_dict_and_metadata")
    except SafetensorError as error:
        raise OSError(f"cannot write {folder}: {error}") from None


class _Encoded(HfQuantizer):
    """A dummy quantizer, which hands `save_pretrained` the encoded tensors and the metadata."""

    is_trainable = True

    def __init__(self, tensors: dict[str, Tensor] | None) -> None:
        super().__init__(QuantizationConfig.of_checkpoint(None))
        self._tensors, self.was_asked = tensors, False

    def is_serializable(self, *args: Any) -> bool:
        return True

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel
    ) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        self.was_asked = True
        return self._tensors, dict(checksums.BLANK)
