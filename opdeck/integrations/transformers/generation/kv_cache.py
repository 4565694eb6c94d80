"""A preallocated KV cache. It borrows a `DynamicCache`'s tokens, and can give them back."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils as stock


class _Layer(stock.CacheLayerMixin):
    """Token `t` is at place `t`. The layers share the `length`, which their owner advances."""

    is_compileable, is_sliding = True, False  # so transformers masks the places not yet filled
    keys: Tensor
    values: Tensor

    def __init__(self, capacity: int, length: Tensor) -> None:
        super().__init__()
        self._capacity, self._length = capacity, length

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.keys, self.values = (
            states.new_zeros(*states.shape[:2], self._capacity, states.shape[3])
            for states in (key_states, value_states)
        )
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self._length, key_states)
        self.values.index_copy_(2, self._length, value_states)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._capacity, 0

    def get_seq_length(self) -> Tensor:
        return self._length[0]

    def get_max_length(self) -> int:
        return self._capacity

    def fill(self, source: stock.DynamicLayer, end: int) -> None:
        """A sliding layer has only its last tokens."""
        if not self.is_initialized:
            self.lazy_initialization(source.keys, source.values)
        elif not self.keys.is_cpu:  # torch's attention multiplies masked values, NaN included
            self.keys.zero_()
            self.values.zero_()
        start = end - source.keys.shape[2]
        self.keys[:, :, start:end], self.values[:, :, start:end] = source.keys, source.values


class KVCache(stock.Cache):
    def __init__(self, source: stock.DynamicCache, capacity: int, device: torch.device) -> None:
        self.length = torch.zeros(1, dtype=torch.long, device=device)
        super().__init__(layers=[_Layer(capacity, self.length) for _ in _in_use(source)])

    @property
    def nbytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in _in_use(self))

    def fill(self, source: stock.DynamicCache, *, move: bool) -> None:
        """`move` empties each layer as it goes, so that the tokens are never all there twice."""
        length = source.get_seq_length()
        self.length.fill_(length)
        for own, theirs in zip(self.layers, _in_use(source), strict=True):
            own.fill(theirs, length)
            if move:
                theirs.keys = theirs.values = None
                theirs.is_initialized = False

    def give_back(self, source: stock.DynamicCache, length: int) -> None:
        """It sets the layers' fields, since their `update` may have been replaced meanwhile."""
        for own, theirs in zip(_in_use(self), source.layers, strict=False):
            if theirs.is_initialized:
                continue
            start = 0
            if theirs.is_sliding:
                start, theirs.cumulative_length = max(length - theirs.sliding_window + 1, 0), length
            theirs.keys = own.keys[:, :, start:length].clone()
            theirs.values = own.values[:, :, start:length].clone()
            theirs.is_initialized = True


class _LentLayer(stock.DynamicLayer):
    """The class of a caller's layer while a graph has its tokens. Any use of it ends the loan."""

    def __getattribute__(self, name: str) -> object:
        _recall(self)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        _recall(self)
        object.__setattr__(self, name, value)


def _recall(layer: _LentLayer) -> None:
    if (recall := _recalls.get(id(layer))) is not None:
        recall()


_recalls: dict[int, Callable[[], None]] = {}


class Loan:
    """Calls `recall` before anybody sees a cache whose tokens have moved into a graph's.

    `recall` must end the loan and give the tokens back. Keeping the cache current at each step
    instead would copy it at each step, whether or not it is read.
    """

    def __init__(self, cache: stock.Cache, recall: Callable[[], None]) -> None:
        layers = [layer for half in halves(cache) if half is not None for layer in half.layers]
        self._classes = [(layer, type(layer)) for layer in layers]
        for layer in layers:
            _recalls[id(layer)] = recall
            object.__setattr__(layer, "__class__", _LentLayer)

    def end(self) -> None:
        for layer, kind in self._classes:
            object.__setattr__(layer, "__class__", kind)
            del _recalls[id(layer)]


class UnchangingCache(stock.DynamicCache):
    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **more: Any
    ) -> tuple[Tensor, Tensor]:
        return copy.copy(self.layers[layer_idx]).update(keys, values, *args, **more)


def unchanging(cache: stock.Cache) -> stock.Cache:
    """The same tokens, in a cache that forgets those that it is given."""
    own, cross = halves(cache)
    twin = UnchangingCache()
    twin.layers = own.layers
    return joined(twin, cross)


def halves(cache: stock.Cache) -> tuple[stock.Cache, stock.Cache | None]:
    """The caches of self-attention and of cross-attention, or None for the second."""
    if type(cache) is stock.EncoderDecoderCache:
        return cache.self_attention_cache, cache.cross_attention_cache
    return cache, None


def joined(own: stock.Cache, cross: stock.Cache | None) -> stock.Cache:
    if cross is None:
        return own
    cache = stock.EncoderDecoderCache(own, stock.DynamicCache())
    cache.cross_attention_cache = cross
    cache.is_updated = dict.fromkeys(range(len(cross.layers)), True)
    return cache


def is_ordinary(cache: stock.Cache | None) -> bool:
    own, cross = halves(cache)
    return _is_ordinary_half(own) and (cross is None or _is_ordinary_half(cross))


def _is_ordinary_half(cache: stock.Cache) -> bool:
    if type(cache) is not stock.DynamicCache:
        return False
    kinds = (stock.DynamicLayer, stock.DynamicSlidingWindowLayer)
    return (
        not cache.offloading
        and cache.get_seq_length() > 0
        and all(type(x) in kinds and not getattr(x, "record_past", False) for x in cache.layers)
    )


def _in_use(cache: stock.Cache) -> list[stock.CacheLayerMixin]:
    return [layer for layer in cache.layers if layer.is_initialized]
