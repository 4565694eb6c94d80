"""The KV cache, which DeepSpeed's injected layers expect their kernel's "workspace" to hold."""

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

# For each returned key tensor that no call has continued yet: its values, and their buffers.
_extensible = WeakIdKeyDictionary()
_resets = 0


class LayerCache:
    def __init__(self) -> None:
        self.tokens = 0
        self.buffers: list[Tensor] = []
        self.is_given = False  # whether the caller passed the past explicitly
        self._resets = _resets

    @classmethod
    def after(cls, past: Sequence[Tensor] | None) -> "LayerCache":
        """A cache that continues `past` without changing it.

        The first continuation avoids a copy.
        """
        cache = cls()
        if past:
            key, value = past
            own_value, buffers = _extensible.pop(key, (None, []))
            is_writable = torch.is_inference_mode_enabled() or not key.is_inference()
            if own_value is value and is_writable:
                cache.tokens, cache.buffers = key.shape[2], buffers
            else:
                cache.extended(key, value)
        cache.is_given = True
        return cache

    def clear(self) -> None:
        self.tokens, self.buffers, self._resets = 0, [], _resets

    def is_continued_by(self, length: int, masked: int | None) -> bool:
        """Whether `length` new tokens, under a mask that is `masked` wide, continue this sequence.

        DeepSpeed takes one token for a decoding step, and several for a new prompt. The mask's
        width, if there is a mask, can show otherwise.
        """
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
        if self.buffers and len(self.buffers[0]) != batch:
            raise ValueError(f"{batch} sequences cannot continue {len(self.buffers[0])} prompts")
        if not self.buffers or self.buffers[0].shape[2] < end:
            larger = [x.new_empty(batch, heads, end + max(end // 2, 64), size) for x in new]
            for buffer, old in zip(larger, self.buffers, strict=False):
                buffer[:, :, :start] = old[:, :, :start]
            self.buffers = larger
        for buffer, x in zip(self.buffers, new, strict=True):
            buffer[:, :, start:end] = x
        self.tokens = end
        key, value = (buffer[:, :, :end] for buffer in self.buffers)
        if self.is_given:
            _extensible[key] = value, self.buffers
        return [key, value]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.serving: LayerCache | None = None
        # The injected model that ran last, by layer. Some functions are not told the model.
        self.latest: dict[int, weakref.ref[LayerCache]] = {}


_thread = _Thread()
# For callers other than an injected model, who tell their layers apart by number.
_numbered: defaultdict[int, LayerCache] = defaultdict(LayerCache)


@contextlib.contextmanager
def serving(cache: LayerCache, index: int) -> Iterator[None]:
    """Makes `cache` current while layer number `index` of an injected model runs."""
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
    """Makes every layer that is passed no past treat its next call as a new prompt."""
    global _resets
    _resets += 1
    reset_numbered_layers()


def release_workspace() -> None:
    """Frees only the caches that no model can still need."""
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
    if not caches or repeats < 1 or any(len(cache.buffers[0]) != batch for cache in caches):
        raise RuntimeError(f"repeating the cache needs a forward pass over {batch} prompts first")
    for cache in caches:
        cache.buffers = [buffer.repeat_interleave(repeats, 0) for buffer in cache.buffers]
    return [buffer[:, :, : cache.tokens] for cache in caches for buffer in cache.buffers]


def _latest() -> list[LayerCache]:
    return [cache for reference in _thread.latest.values() if (cache := reference())]
