"""Sorts a cache's tensors by what a step does to them.

A layer's keys and values gain a token at each step, and those of an encoder's output stay as they
are. Any other tensor is taken to keep its size, as a convolution's or a recurrence's state does.
`KVCache.step` holds the model to that.
"""

from collections.abc import Hashable
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers import cache_utils as stock

from .layers import has_stock_update
from .low_precision import LowPrecisionCache
from .tree import Path, is_object, name_of, walk

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, type, PreTrainedConfig)
# They say how the cache was made, and no step reads them.
_ORIGINS = ("_is_user_defined", "layer_class_to_replicate", "_sliding_window_tensor")
_KEYS_AND_VALUES = ("keys", "values")
_GROWING = (*_KEYS_AND_VALUES, "cumulative_length")


class Contents(NamedTuple):
    """A cache's parts, by their paths in its tree."""

    layers: dict[Path, stock.DynamicLayer]  # those that hold the tokens so far
    memory: dict[Path, Tensor]  # the keys and values of an encoder's output
    fixed: dict[Path, Tensor]
    constants: dict[Path, object]
    objects: dict[Path, object]


def contents_of(cache: object) -> Contents:
    found = Contents({}, {}, {}, {}, {})
    length = length_of(cache)
    for path, node, is_leaf in walk(cache):
        is_memory = path[:1] == ("cross_attention_cache",)
        if not is_leaf:
            if is_object(node, path):
                found.objects[path] = node
            # A layer with another length attends to something else, such as an image.
            if _has_tokens(node) and not is_memory and node.get_seq_length() == length:
                found.layers[path] = node
            continue
        if not path or path[-1] in _ORIGINS or (path[:-1] in found.layers and path[-1] in _GROWING):
            continue
        if not isinstance(node, Tensor):
            found.constants[path] = node
        elif is_memory and path[-1] in _KEYS_AND_VALUES:
            found.memory[path] = node
        else:
            found.fixed[path] = node
    return found


def _has_tokens(layer: object) -> TypeGuard[stock.DynamicLayer]:
    return isinstance(layer, stock.DynamicLayer) and layer.get_seq_length() > 0


def split_cache(cache: stock.Cache) -> tuple[stock.Cache, stock.Cache | None]:
    """The caches of self-attention and of cross-attention, or None for the second."""
    if isinstance(cache, stock.EncoderDecoderCache):
        return cache.self_attention_cache, cache.cross_attention_cache
    return cache, None


def length_of(cache: object) -> int | None:
    """How many tokens it has seen, or None if it does not count them."""
    layers = getattr(split_cache(cache)[0], "layers", ())
    for layer in layers:
        if _has_tokens(layer):
            return int(layer.get_seq_length())
    counts = (int(layer.get_seq_length()) for layer in layers if hasattr(layer, "get_seq_length"))
    return next(filter(None, counts), None)


def keeps_each_token(cache: object) -> bool:
    """Whether it has keys and values, and not only state of one size."""
    return any(map(_has_tokens, getattr(split_cache(cache)[0], "layers", ())))


def window_of(layer: stock.DynamicLayer) -> int | None:
    """How many tokens a step sees at most, its own included."""
    return layer.sliding_window if isinstance(layer, stock.DynamicSlidingWindowLayer) else None


def is_shared_by_rows(tensor: Tensor) -> bool:
    """Whether all rows are views of one, as an encoder's keys are for the beams of one input."""
    return len(tensor) > 1 and tensor.stride(0) == 0


def layout(cache: object) -> Hashable:
    """Equal for the caches that one `KVCache` can hold, whatever their lengths."""
    found = contents_of(cache)
    by_token = [tensor for layer in found.layers.values() for tensor in (layer.keys, layer.values)]
    by_token += found.memory.values()
    constants = found.constants.items()
    return (
        tuple(map(type, found.objects.values())),
        tuple((t.dtype, t.shape[:-2], t.shape[-1]) for t in by_token),
        tuple(map(is_shared_by_rows, found.memory.values())),
        tuple((path, t.dtype, t.shape) for path, t in found.fixed.items()),
        tuple((path, id(v) if isinstance(v, PreTrainedConfig) else v) for path, v in constants),
    )


def cache_obstacle(cache: object, most_tokens: int = 1) -> str | None:
    """Why a `KVCache` cannot hold it. With `most_tokens` above 1, it must allow cropping too."""
    if cache is None:
        return "it keeps no cache"
    unfit = f"its cache is a {type(cache).__name__} that a graph cannot hold"
    if isinstance(cache, tuple):  # a step makes a new one
        return unfit
    found = contents_of(cache)
    for node in found.objects.values():
        if not _is_understood(node):
            return unfit
        if getattr(node, "record_past", False) and most_tokens == 1:
            return "its cache records its past"
    for path, value in found.constants.items():
        if not isinstance(value, _CONSTANTS):
            return f"its cache's {name_of(path)} is of the unknown type {type(value).__name__}"
    if not (found.layers or found.fixed):
        return "its cache is empty"
    if found.fixed and most_tokens > 1:
        return f"its cache's {name_of(next(iter(found.fixed)))} cannot be cropped"
    return None


def _is_understood(node: object) -> bool:
    """Whether it is one of transformers' classes that keep their tokens in the usual way."""
    is_known = type(node) is LowPrecisionCache or type(node).__module__.startswith("transformers.")
    if not is_known or getattr(node, "offloading", False):
        return False
    return not isinstance(node, stock.CacheLayerMixin) or has_stock_update(node)
