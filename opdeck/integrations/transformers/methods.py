"""The replacements for patched methods of `PreTrainedModel` and `GenerationConfig`.

Calls on other models pass straight through. This module is imported in the middle of other imports,
and under any release of transformers, so it imports most of what it needs late.
"""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from opdeck.integrations.overrides import overriding

from .attachment import has_our_config, has_our_quantizer, has_quantized_weights, rebind_hook
from .folders.generation_settings import keeping_cache_dtype
from .release import using_internals

if TYPE_CHECKING:
    from transformers import GenerationConfig, KernelConfig, PreTrainedModel


def save_pretrained(
    stock: Callable[..., None],
    model: "PreTrainedModel",
    save_directory: str | os.PathLike[str],
    *args: Any,
    **kwargs: Any,
) -> None:
    from opdeck.parallel.shards.state import group_of

    from .folders.replacing import holds_our_files

    folder = Path(save_directory)
    is_ours = has_quantized_weights(model) or has_our_quantizer(model) or has_our_config(model)
    if not (is_ours or group_of(model) or holds_our_files(folder)):
        return stock(model, save_directory, *args, **kwargs)
    with using_internals("save_pretrained"):
        from .saving.model import save

    names = list(inspect.signature(stock).parameters)[2:]
    return save(stock, model, folder, {**dict(zip(names, args, strict=False)), **kwargs})


def generation_settings(
    stock: Callable[..., dict[str, object]], config: "GenerationConfig", *args: Any, **kwargs: Any
) -> dict[str, object]:
    return keeping_cache_dtype(stock(config, *args, **kwargs))


def resize_token_embeddings(
    stock: Callable[..., nn.Module], model: "PreTrainedModel", *args: Any, **kwargs: Any
) -> nn.Module:
    """The embeddings and the head become float, so that the new rows can be trained."""
    from opdeck.parallel.shards.state import group_of

    if group_of(model):
        raise RuntimeError(
            "resize_token_embeddings needs the whole model: call it before the model is sharded"
        )
    if not has_quantized_weights(model):
        return stock(model, *args, **kwargs)
    from opdeck.inject.quantize.dequantizing import dequantize_modules
    from opdeck.inject.rollback import all_or_nothing

    from .batch_invariance import make_batch_invariant
    from .layers import per_layer_embeddings

    sizes = inspect.signature(stock).bind(model, *args, **kwargs).arguments
    table, others = model.get_input_embeddings(), per_layer_embeddings(model)
    wanted = sizes.get("new_num_tokens")
    has_that_size = all(wanted in (None, len(each.weight)) for each in (table, *others))
    if has_that_size and not sizes.get("pad_to_multiple_of"):
        return table
    with all_or_nothing(model):
        dequantize_modules([*_holders_of_the_vocabulary(model), *others], trainable=True)
        table = stock(model, *args, **kwargs)
        make_batch_invariant(model)
        return table


def _holders_of_the_vocabulary(model: "PreTrainedModel") -> list[nn.Module]:
    """The token embeddings, the head, and every module that is tied to them."""
    parts = [model.get_input_embeddings(), model.get_output_embeddings()]
    if model.config.is_encoder_decoder:
        halves = (model.get_encoder(), model.get_decoder())
        parts += [half.get_input_embeddings() for half in halves]
    weights = {id(weight) for part in parts if part is not None for weight in part.parameters()}
    return [m for m in model.modules() if weights & set(map(id, m.parameters(recurse=False)))]


def set_state(stock: Callable[..., None], model: "PreTrainedModel", state: object) -> None:
    stock(model, state)
    rebind_hook(model)


def set_use_kernels(
    stock: Callable[..., None],
    model: "PreTrainedModel",
    use_kernels: bool,
    kernel_config: "KernelConfig | None" = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Load without hub kernels on a device that the hub lacks, unless the caller named some.

    opdeck's own kernels serve any device, so they are installed directly.
    """
    config = kernel_config or getattr(model, "kernel_config", None)
    if use_kernels and config is not None:
        from .kernel_hooks.models import kernelize, needs_direct_call

        if needs_direct_call(model, config):
            _stop_using_kernels(stock, model)
            kernelize(model)
            return None
    try:
        return stock(model, use_kernels, kernel_config, *args, **kwargs)
    except ValueError as error:
        was_asked = use_kernels and config is not None
        if was_asked or not str(error).startswith("Unsupported device type"):
            raise
    return _stop_using_kernels(stock, model)


def _stop_using_kernels(stock: Callable[..., None], model: "PreTrainedModel") -> None:
    with overriding(model, _kernels_device=torch.device("cpu")):  # undoing asks for a device too
        stock(model, False)
