"""`save_model`, which writes a folder or a GGUF file as the name says."""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from opdeck._utils.patching import Feature, require_feature
from opdeck.integrations.transformers.attachment import has_quantized_weights
from opdeck.integrations.transformers.folders.generation_settings import CACHE_DTYPE
from opdeck.integrations.transformers.folders.weight_files import entry_names
from opdeck.integrations.transformers.release import recent_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def save_model(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    tokenizer: "PreTrainedTokenizerBase | str | os.PathLike[str] | None" = None,
) -> Path:
    """`model.save_pretrained(folder)`. It returns the path of the weights, or of their index.

    A name that ends in `.gguf` gives a GGUF file instead, which may hold a float model too.
    `tokenizer` is the file's, or says where to find it. By default that is the model's source.
    """
    if not isinstance(model, recent_transformers().PreTrainedModel):
        if hasattr(model, "merge_and_unload"):
            raise TypeError(
                "save_model takes a model with no adapter: call merge_and_unload() first"
            )
        raise TypeError("save_model takes a transformers model; save any other's state_dict()")
    if is_gguf_name(folder):
        from .gguf import save_gguf

        save_gguf(model, Path(folder), tokenizer)
        if getattr(model.generation_config, CACHE_DTYPE, None) is not None:
            message = f"a GGUF file has no place for {CACHE_DTYPE}: set it again after opening"
            warnings.warn(message, stacklevel=2)
        return Path(folder)
    if tokenizer is not None:
        raise ValueError("tokenizer is for a GGUF file; for a folder, call its save_pretrained")
    if not has_quantized_weights(model):
        raise ValueError("the model has no quantized layer; save it with save_pretrained")
    require_feature(Feature.SAVING)
    type(model).save_pretrained(model, folder)
    single, index = (Path(folder, name) for name in entry_names(None))
    return index if index.exists() else single


def is_gguf_name(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == ".gguf"
