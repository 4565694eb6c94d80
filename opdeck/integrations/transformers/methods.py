"""Wraps the methods of `PreTrainedModel` that would go wrong on quantized weights.

A quantizer's hooks serve only the model that `from_pretrained` returned, and not its submodules or
a model that got its weights in another way. None of them makes a save atomic.
"""

import inspect
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel

from opdeck.inject.quantize.dequantizing import dequantize_modules
from opdeck.inject.rollback import all_or_nothing
from opdeck.integrations.wrapping import attributes, wrap
from opdeck.nn import QuantizedWeight
from opdeck.nn.quantized_module import with_weights
from opdeck.parallel.parallelize import is_tensor_parallel
from opdeck.parallel.shards.placement import group_of

from .config import QuantizationConfig
from .quantizer import OpdeckQuantizer
from .saving import checksums
from .saving.encoding import Encoder
from .saving.folder import needs_care, replacing_model
from .saving.resuming import join_saved_weights
from .saving.tensor_parallel import save_adapters, save_split


def install() -> None:
    wrap(
        PreTrainedModel,
        save_pretrained=_save_pretrained,
        resize_token_embeddings=_resize_token_embeddings,
        _load_from_state_dict=_load_from_state_dict,
        set_use_kernels=_set_use_kernels,
    )


def has_quantized_weights(module: Any) -> bool:
    return any(isinstance(parameter, QuantizedWeight) for parameter in module.parameters())


def _save_pretrained(stock: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    _, *names = inspect.signature(stock).parameters
    options = {**dict(zip(names, args, strict=False)), **kwargs}
    is_quantized, settings = (
        has_quantized_weights(model),
        vars(model.config).get("quantization_config"),
    )
    has_our_config = isinstance(settings, QuantizationConfig)
    if "save_directory" not in options:
        return stock(model, *args, **kwargs)
    folder, team = Path(options["save_directory"]), group_of(model)
    if getattr(model, "_hf_peft_config_loaded", False):  # which saves only the adapters
        return save_adapters(stock, model, options) if team else stock(model, *args, **kwargs)
    if not (is_quantized or has_our_config or is_tensor_parallel(model) or needs_care(folder)):
        return stock(model, *args, **kwargs)
    if options.get("push_to_hub"):
        raise ValueError("save this model first, and then call its push_to_hub")
    if options.get("distributed_checkpoint"):
        raise ValueError(
            "distributed_checkpoint=True cannot save or replace a model of opdeck's: use "
            "opdeck.parallel.save_checkpoint"
        )
    if team:
        return save_split(stock, model, options)
    if is_tensor_parallel(model):
        raise RuntimeError("save_pretrained needs a model that was split by this release of opdeck")
    if not options.get("is_main_process", True):
        return None if is_quantized else stock(model, *args, **kwargs)
    if not (is_quantized or getattr(model, "should_save_on_this_rank", bool)(True)):
        return stock(model, *args, **kwargs)

    quantizer = None if has_our_config else getattr(model, "hf_quantizer", None)
    if is_quantized:
        state = with_weights(options.get("state_dict") or model.state_dict())
        encoder = Encoder(model, state)
        tensors = encoder.encode({name: state[name] for name in encoder.names})
        stored = encoder.settings()
        settings = stored and QuantizationConfig._for_stored(stored)
        quantizer = _Encoded(settings or QuantizationConfig(), tensors)
        options["save_original_format"] = False  # that is done
    elif quantizer is None:
        quantizer = _Encoded(QuantizationConfig(), options.get("state_dict"))
    try:
        with (
            replacing_model(folder, model.config, options.get("variant")) as draft,
            # Any rank may save a quantized model, which each holds whole.
            attributes(model, hf_quantizer=quantizer, should_save_on_this_rank=bool),
            attributes(model.config, quantization_config=settings),
        ):
            if settings is None or (has_our_config and not is_quantized):
                del model.config.quantization_config
            stock(model, **{**options, "save_directory": draft.path})
    except SafetensorError as error:
        raise OSError(f"cannot write {folder}: {error}") from None
    if is_quantized:  # a configuration that is saved again must still describe the files
        model.config.quantization_config = settings


class _Encoded(OpdeckQuantizer):
    """Gives transformers the files' metadata, and the tensors unless they are the model's own."""

    def __init__(self, config: QuantizationConfig, tensors: dict[str, Tensor] | None) -> None:
        super().__init__(config)
        self._tensors = tensors

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        return self._tensors, dict(checksums.BLANK)


def _resize_token_embeddings(stock: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """The embeddings and the head become float, so that the new rows can be trained."""
    if is_tensor_parallel(model):
        raise RuntimeError(
            "resize_token_embeddings needs the whole model: call it before the split"
        )
    if not has_quantized_weights(model):
        return stock(model, *args, **kwargs)
    sizes = inspect.signature(stock).bind(model, *args, **kwargs).arguments
    table = model.get_input_embeddings()
    has_that_size = sizes.get("new_num_tokens") in (None, len(table.weight))
    if has_that_size and not sizes.get("pad_to_multiple_of"):
        return table
    parts = [part for part in (table, model.get_output_embeddings()) if part is not None]
    for half in ("encoder", "decoder") if model.config.is_encoder_decoder else ():
        parts.append(getattr(model, f"get_{half}")().get_input_embeddings())
    weights = {id(parameter) for part in parts for parameter in part.parameters()}
    holders = [m for m in model.modules() if weights & set(map(id, m.parameters(recurse=False)))]
    with all_or_nothing(model):
        dequantize_modules(holders, trainable=True)
        return stock(model, *args, **kwargs)


def _set_use_kernels(stock: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers looks for hub kernels unasked, and fails on a device that the hub lacks."""
    try:
        return stock(model, *args, **kwargs)
    except ValueError as error:
        was_asked = getattr(model, "kernel_config", None) is not None
        if was_asked or not str(error).startswith("Unsupported device type"):
            raise
    with attributes(model, _kernels_device=torch.device("cpu")):  # undoing asks for a device too
        return stock(model, False)


def _load_from_state_dict(
    stock: Any, model: Any, state: dict[str, Tensor], prefix: str, *rest: Any
) -> Any:
    """`Trainer` resumes by giving a saved file's tensors to `load_state_dict`."""
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None or isinstance(quantizer, OpdeckQuantizer):
        join_saved_weights(model, state, prefix)
    return stock(model, state, prefix, *rest)
