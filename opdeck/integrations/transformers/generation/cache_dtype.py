"""The `kv_cache_dtype` setting of `generate`."""

from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation.utils import ALL_CACHE_NAMES

from .call import Call
from .kv_cache.narrow import NarrowCache, cache_type, make_narrow, refusal

_NAME = "kv_cache_dtype"


def take_cache_dtype(
    model: PreTrainedModel, config: GenerationConfig | None, kwargs: dict[str, Any]
) -> torch.dtype | None:
    """As for any setting, a keyword comes first, then the call's `config`, then the model's."""
    if _NAME in kwargs:
        chosen = kwargs.pop(_NAME)
    else:
        own = getattr(model, "generation_config", None)
        chosen = getattr(config, _NAME, None) or getattr(own, _NAME, None)
    return None if chosen is None else cache_type(chosen)


def apply_cache_dtype(call: Call, dtype: torch.dtype | None) -> None:
    vars(call.config).pop(_NAME, None)  # an assistant gets a copy of these, and has its own
    if dtype is None:
        return
    if not call.config.use_cache:
        raise refusal("use_cache=False")
    make_narrow(call.cache, call.model.config, dtype)


def cache_arguments(model: PreTrainedModel, dtype: str | None) -> dict[str, NarrowCache]:
    """With these, a forward pass attends as `generate` does under that setting."""
    return {} if dtype is None else {ALL_CACHE_NAMES[0]: NarrowCache(model.config, dtype)}
