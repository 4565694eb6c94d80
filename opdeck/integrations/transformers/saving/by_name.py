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
from opdeck.quantization.formats.gguf.parts import is_gguf_name

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def save_model(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    tokenizer: "PreTrainedTokenizerBase | str | os.PathLike[str] | None" = None,
) -> Path:
    """Save a transformers model as a folder or as a GGUF file.

    For a folder this is `model.save_pretrained(folder)`, and the model must be quantized. A GGUF
    file may also hold a float model. Either is replaced atomically, and may be the one that the
    model was loaded from.

    In a GGUF file, a quantized weight gets the smallest block type that holds it exactly. Failing
    that, its scales are rounded to fp16, as for opdeck's int8. Codes that fit no block type, such
    as act-order GPTQ's, are quantized again to Q8_0, with a warning. Float matrices are BF16 or F16
    where that is exact, and otherwise F32. The file also holds the special tokens and chat
    templates, and from `generation_config` the stop tokens, `suppress_tokens`, temperature, top-k,
    top-p, min-p and repetition penalty. `do_sample=False` is stored as a temperature of 0.

    Args:
        model: The model. Merge any adapter first, with `merge_and_unload()`.
        folder: The folder to write, or the file if the name ends in `.gguf`.
        tokenizer: For a GGUF file only: the tokenizer, or a source that `load_tokenizer` opens. The
            default is the source of the model. It is required if the model has no such source, or
            if its embedding was resized.

    Returns:
        The path of the GGUF file, or of the folder's weights or their index.

    Raises:
        TypeError: If `model` is not a transformers model.
        ValueError: If a float model is to be saved as a folder, or if GGUF cannot express the model
            or its tokenizer. The message names the cause.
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
