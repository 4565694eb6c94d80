"""The `kv_cache_dtype` setting of `generate`."""

from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation.utils import ALL_CACHE_NAMES

from opdeck.integrations.transformers.folders.generation_settings import CACHE_DTYPE

from .call import Call
from .kv_cache.low_precision import (
    LowPrecisionCache,
    cache_dtype_error,
    cache_type,
    convert_to_low_precision,
)


def take_cache_dtype(
    model: PreTrainedModel, config: GenerationConfig | None, kwargs: dict[str, Any]
) -> torch.dtype | None:
    """Pops the setting from `kwargs`, or else reads the call's `config`, or else the model's."""
    if CACHE_DTYPE in kwargs:
        chosen = kwargs.pop(CACHE_DTYPE)
    else:
        chosen = getattr(config, CACHE_DTYPE, None)
        if chosen is None:
            chosen = getattr(getattr(model, "generation_config", None), CACHE_DTYPE, None)
    return None if chosen is None else cache_type(chosen)


def apply_cache_dtype(call: Call, dtype: torch.dtype | None) -> None:
    """Makes the call's KV cache store that dtype. Raises `ValueError` if it cannot."""
    vars(call.config).pop(CACHE_DTYPE, None)  # an assistant gets a copy of these, and has its own
    if dtype is None:
        return
    if not call.config.use_cache:
        raise cache_dtype_error("use_cache=False")
    convert_to_low_precision(call.cache, call.model.config, dtype)


def cache_arguments(model: PreTrainedModel, dtype: str | None) -> dict[str, LowPrecisionCache]:
    """The arguments with which a forward pass attends as `generate` does under that setting."""
    return {} if dtype is None else {ALL_CACHE_NAMES[0]: LowPrecisionCache(model.config, dtype)}
