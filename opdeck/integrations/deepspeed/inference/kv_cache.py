"""The keys and values that DeepSpeed's injected layers leave to their kernel's "workspace"."""

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

__all__ = ["release_workspace", "reset_cache", "retake_workspace"]
SUFFIXED = ("allocate_workspace", "repeat_kv_cache")

# For keys that were handed out and that nothing has gone on from: their values, and the stores.
_extensible = WeakIdKeyDictionary()
_resets = 0


class LayerCache:
    def __init__(self) -> None:
        self.tokens = 0
        self.stores: list[Tensor] = []
        self.is_given = False  # the caller has said what came before, so there is no guessing
        self._resets = _resets

    @classmethod
    def after(cls, past: Sequence[Tensor] | None) -> "LayerCache":
        """Goes on from these keys and values, in place if no other call has, and changes none."""
        cache = cls()
        if past:
            key, value = past
            own_value, stores = _extensible.pop(key, (None, []))
            is_writable = torch.is_inference_mode_enabled() or not key.is_inference()
            if own_value is value and is_writable:
                cache.tokens, cache.stores = key.shape[2], stores
            else:
                cache.extended(key, value)
        cache.is_given = True
        return cache

    def clear(self) -> None:
        self.tokens, self.stores, self._resets = 0, [], _resets

    def is_continued_by(self, length: int, masked: int | None) -> bool:
        """DeepSpeed takes one token to go on, and more to start anew. A mask's width may know."""
        if self.is_given:
            return True
        if self._resets != _resets:
            return False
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
        key, value = (store[:, :, :end] for store in self.stores)
        if self.is_given:
            _extensible[key] = value, self.stores
        return [key, value]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.serving: LayerCache | None = None
        # The injected model that ran last, by layer. Some functions are told of no model.
        self.latest: dict[int, weakref.ref[LayerCache]] = {}


_thread = _Thread()
# For callers other than an injected model, who tell their layers apart by number.
_numbered: defaultdict[int, LayerCache] = defaultdict(LayerCache)


@contextlib.contextmanager
def serving(cache: LayerCache, index: int) -> Iterator[None]:
    """While layer number `index` of an injected model runs."""
    if index == 0:
        _thread.latest.clear()
    _thread.serving, _thread.latest[index] = cache, weakref.ref(cache)
    try:
        yield
    finally:
        _thread.serving = None


def of_layer(layer_id: int) -> LayerCache:
    if _thread.serving:
        return _thread.serving
    _thread.latest.clear()
    return _numbered[layer_id]


def reset_numbered_layers() -> None:
    _numbered.clear()


def reset_cache() -> None:
    """Every layer that has to guess takes its next call for a new prompt."""
    global _resets
    _resets += 1
    reset_numbered_layers()


def release_workspace() -> None:
    """It drops nothing that another model may still need."""
    reset_numbered_layers()
    for cache in _latest():
        if cache.is_given:
            cache.clear()


def allocate_workspace(*sizes: int) -> None:
    """Each layer's cache grows as it is filled, so the sizes set no limit."""
    reset_numbered_layers()


def retake_workspace() -> bool:
    return True


def repeat_kv_cache(batch: int, repeats: int) -> list[Tensor]:
    """Makes `repeats` sequences of each prompt. It returns each layer's keys, then its values."""
    layers = _latest() or [_numbered[layer_id] for layer_id in sorted(_numbered)]
    caches = [cache for cache in layers if cache.tokens]
    if not caches or repeats < 1 or any(len(cache.stores[0]) != batch for cache in caches):
        raise RuntimeError(f"repeating the cache needs a forward pass over {batch} prompts first")
    for cache in caches:
        cache.stores = [store.repeat_interleave(repeats, 0) for store in cache.stores]
    return [store[:, :, : cache.tokens] for cache in caches for store in cache.stores]


def _latest() -> list[LayerCache]:
    return [cache for reference in _thread.latest.values() if (cache := reference())]
