"""A KV cache that stores its keys and values in 16 or 8 bits.

It keeps transformers' layers, which hold the stored tensors. `update` returns a wrapper that
opdeck's attention reads as it is (see `graphs/low_precision_kv.py`).
"""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin

from opdeck.graphs.low_precision_kv import wrap_stored
from opdeck.ops.attention.functions import CACHE_TYPES, store_heads

from .layers import has_stock_update

REPLACED_CACHE = "a model that replaces its cache, as one with prefix tuning does"


def cache_type(dtype: object) -> torch.dtype:
    found = CACHE_TYPES.get(dtype) if isinstance(dtype, str) else dtype
    if not (isinstance(found, torch.dtype) and found in CACHE_TYPES.values()):
        raise ValueError(f"kv_cache_dtype must be one of {', '.join(CACHE_TYPES)}, not {dtype!r}")
    return found


class LowPrecisionCache(DynamicCache):
    """A `DynamicCache` that stores its keys and values in 16 or 8 bits.

    `generate(kv_cache_dtype=...)` makes one, and turns an empty `DynamicCache` that it is given
    into one. For a decoding loop of your own, pass one as the model's cache, under
    `torch.no_grad()`.

    Only a model that opdeck has injected or loaded reads that setting, and an assistant goes by its
    own. `generate` raises `ValueError` if it is combined with prefix tuning, a cache that holds
    tokens in another dtype, `use_cache=False`, token healing, a static or offloaded cache, FSDP or
    ZeRO-3, another search than greedy, sampling, beams or assisted, or a model's own `generate`.

    A token is rounded before anything attends to it, itself included, so a result does not depend
    on how the tokens were split between calls. Convolution and recurrent state keeps its dtype. The
    layers' `keys` and `values` are the stored tensors.

    opdeck's attention reads the stored form directly. Any other code gets one layer at a time in
    the model's dtype, which saves memory but no time. That applies to latent attention, attention
    in a model's own code, a prefill on a GPU, and a device without opdeck's kernels.

    Args:
        config: The model's configuration.
        kv_cache_dtype: "float16", "bfloat16" or "int8", or that dtype of torch's. In float16, a
            value above 65,504 becomes infinite, and the logits NaN. int8 stores an 8-bit code for
            each value, and a bfloat16 scale and offset for every 32 values of a head.

    Raises:
        ValueError: The dtype is another one, or the model has cross-attention, keeps no keys and
            values, or has cache layers of its own.
    """

    __module__ = "opdeck.integrations.transformers"  # for pickles

    def __init__(self, config: PreTrainedConfig, kv_cache_dtype: str | torch.dtype) -> None:
        super().__init__(config=config)
        self.kv_cache_dtype = cache_type(kv_cache_dtype)
        _check(self, config)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Stores a layer's new keys and values, and returns all of them in the dtype given."""
        if torch.is_grad_enabled() and (key_states.requires_grad or value_states.requires_grad):
            raise RuntimeError(
                "a LowPrecisionCache passes no gradient: use it under torch.no_grad()"
            )
        new = (store_heads(states, self.kv_cache_dtype) for states in (key_states, value_states))
        keys, values = super().update(*new, *args, **kwargs)
        return wrap_stored(keys, key_states.dtype), wrap_stored(values, value_states.dtype)


def convert_to_low_precision(cache: object, config: PreTrainedConfig, dtype: torch.dtype) -> None:
    """Converts an empty cache in place, since the caller of `generate` may hold it."""
    if isinstance(cache, LowPrecisionCache):
        if cache.kv_cache_dtype is not dtype:
            raise cache_dtype_error(f"a cache that holds {cache.kv_cache_dtype}")
        return
    _check(cache, config)
    assert isinstance(cache, DynamicCache)
    if _holds_tokens(cache):
        raise cache_dtype_error("a cache that already holds tokens at full precision")
    cache.__class__ = LowPrecisionCache
    cache.kv_cache_dtype = dtype


def is_unused_low_precision(cache: object) -> bool:
    return isinstance(cache, LowPrecisionCache) and not _holds_tokens(cache)


def _holds_tokens(cache: DynamicCache) -> bool:
    return any(getattr(layer, "keys", None) is not None for layer in cache.layers)


def cache_dtype_error(cause: str) -> ValueError:
    return ValueError(f"kv_cache_dtype cannot be used with {cause}")


def _check(cache: object, config: PreTrainedConfig) -> None:
    # Cross-attention reads a layer's tensors itself, and not through `update`.
    text_config = config.get_text_config(decoder=True)
    names = ("cross_attention_layers", "add_cross_attention")
    if config.is_encoder_decoder or any(getattr(text_config, name, None) for name in names):
        raise cache_dtype_error("a model that has cross-attention")
    if cache is None:
        raise cache_dtype_error("a model that makes its own cache, or keeps none")
    if type(cache) not in (DynamicCache, LowPrecisionCache):
        raise cache_dtype_error(f"a {type(cache).__name__}")
    assert isinstance(cache, DynamicCache)
    if cache.offloading:
        raise cache_dtype_error("a cache that is offloaded")
    layers = [layer for layer in cache.layers if isinstance(layer, CacheLayerMixin)]
    if cache.layers and not layers:
        raise cache_dtype_error("a model that keeps no keys and values")
    for layer in layers:
        if not has_stock_update(layer):
            raise cache_dtype_error(f"a cache that has a {type(layer).__name__}")
