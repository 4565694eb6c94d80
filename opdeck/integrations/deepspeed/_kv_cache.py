"""The keys and values that DeepSpeed's injected layers leave to their kernel's "workspace"."""

from collections import defaultdict
from typing import Any

from torch import Tensor

__all__ = ["release_workspace", "reset_cache", "retake_workspace"]
TYPED = ("allocate_workspace", "repeat_kv_cache")


class LayerCache:
    def __init__(self) -> None:
        self.tokens = 0
        self.stores: list[Tensor] = []

    def clear(self) -> None:
        self.tokens, self.stores = 0, []

    def is_continued_by(self, length: int, masked: int | None) -> bool:
        """DeepSpeed takes one token to go on, and more to start anew. A mask's width may know."""
        if length == 1:
            return masked != 1
        return self.tokens > 1 and masked == self.tokens + length

    def extended(self, *new: Tensor) -> list[Tensor]:
        batch, heads, length, size = new[0].shape
        start, end = self.tokens, self.tokens + length
        if self.stores and len(self.stores[0]) != batch:
            raise ValueError(f"{batch} sequences cannot go on from {len(self.stores[0])} prompts")
        if not self.stores or self.stores[0].shape[2] < end:
            larger = [x.new_empty(batch, heads, end + max(end // 2, 64), size) for x in new]
            for store, old in zip(larger, self.stores, strict=False):
                store[:, :, :start] = old[:, :, :start]
            self.stores = larger
        for store, x in zip(self.stores, new, strict=True):
            store[:, :, start:end] = x
        self.tokens = end
        return [store[:, :, :end] for store in self.stores]


_layers: defaultdict[int, LayerCache] = defaultdict(LayerCache)


def of_layer(layer_id: int) -> LayerCache:
    return _layers[layer_id]


def reset_cache() -> None:
    _layers.clear()


release_workspace = reset_cache


def allocate_workspace(*sizes: Any) -> None:
    """Each layer's cache grows as it is filled, so the sizes set no limit."""
    reset_cache()


def retake_workspace() -> bool:
    return True


def repeat_kv_cache(batch: int, repeats: int) -> list[Tensor]:
    """Makes `repeats` sequences of each prompt. It returns each layer's keys, then its values."""
    caches = [_layers[key] for key in sorted(_layers) if _layers[key].tokens]
    if not caches or repeats < 1 or any(len(cache.stores[0]) != batch for cache in caches):
        raise RuntimeError(f"repeating the cache needs a forward pass over {batch} prompts first")
    for cache in caches:
        cache.stores = [store.repeat_interleave(repeats, 0) for store in cache.stores]
    return [store[:, :, : cache.tokens] for cache in caches for store in cache.stores]
