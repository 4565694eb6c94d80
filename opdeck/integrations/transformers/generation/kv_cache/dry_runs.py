"""Lets a step run on a model's own cache and leave it unchanged."""

import math
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor
from transformers import cache_utils as stock

from .contents import contents_of, length_of, window_of
from .tree import mix_in, node_at, put, rebuilt

_Cache = TypeVar("_Cache")


class _DryRunLayer:
    """A mixin that keeps only the shapes of its tensors, or a step would double the memory."""

    def update(self, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        own_class: type[stock.DynamicLayer] = type(self).__bases__[0]
        results = own_class.update(self, *args, **kwargs)
        for name in ("keys", "values"):
            tensor = vars(self)[name]
            nothing = math.nan if tensor.is_floating_point() else 255  # which unpacks as NaN
            vars(self)[name] = tensor.new_full((), nothing).expand_as(tensor)
        return results


def dry_run_copy(cache: _Cache) -> _Cache:
    """A cache for one step, which gives the same results as this one and leaves it unchanged."""
    found, other = contents_of(cache), rebuilt(cache)
    for path, layer in found.layers.items():
        # Assisted decoding in transformers 5.17 leaves a tensor here, which a step adds to.
        if window_of(layer) is not None:
            node_at(other, path).cumulative_length = int(layer.cumulative_length)
        mix_in(_DryRunLayer, node_at(other, path))
    for path, tensor in found.fixed.items():
        put(other, path, tensor.clone())
    return other


def checkpoint(cache: object) -> Callable[[], None]:
    """Returns a function that removes the next step's tokens from the cache again."""
    found, length = contents_of(cache), length_of(cache)
    fixed = {path: tensor.clone() for path, tensor in found.fixed.items()}
    # A sliding layer drops its oldest token. To keep the others too would double their memory.
    windows = {
        path: (layer.keys, layer.values, int(layer.cumulative_length))
        for path, layer in found.layers.items()
        if window_of(layer) is not None
    }

    def take_back() -> None:
        for path, layer in found.layers.items():
            if path in windows:
                layer.keys, layer.values, layer.cumulative_length = windows[path]
            else:
                layer.keys = layer.keys[..., :length, :].contiguous()
                layer.values = layer.values[..., :length, :].contiguous()
        for path, leaf in (found.constants | fixed).items():
            put(cache, path, leaf)

    return take_back
