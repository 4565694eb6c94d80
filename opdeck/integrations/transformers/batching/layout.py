"""Runs a model on a cache of its own class, whose layers keep their tokens in pages."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache

from opdeck.inject.batch_invariant.float_models import invariant_mode_in_batch
from opdeck.inject.batching.paged_kv import (
    AttentionSpan,
    Inputs,
    LayerPages,
    PagedPass,
    PagingError,
)
from opdeck.integrations.transformers.generation.kv_cache import cache_obstacle
from opdeck.integrations.transformers.generation.kv_cache.contents import contents_of, window_of
from opdeck.integrations.transformers.generation.kv_cache.low_precision import LowPrecisionCache
from opdeck.integrations.transformers.generation.kv_cache.tree import (
    keep_changes,
    mix_in,
    name_of,
    node_at,
    put,
    rebuilt,
)
from opdeck.integrations.transformers.generation.steps import Steps
from opdeck.ops.attention.functions import store_heads

_COUNTER = "cumulative_length_linear"  # only `get_seq_length` reads it
_CONSTANTS = (bool, int, float, str)


class CacheLayout:
    """Maps a model's cache onto pages and rows of state.

    It is made from the model's eager steps for one sequence. The trial then sets `longest`,
    `can_resume` and `spans`.
    """

    longest, can_resume = 0, True

    def __init__(self, steps: Steps) -> None:
        cache = steps.cache
        if reason := cache_obstacle(cache):
            raise PagingError(reason)
        if not isinstance(cache, Cache):
            raise PagingError(f"its cache is a {type(cache).__name__} of its own")
        found = contents_of(cache)
        if found.memory:
            raise PagingError("it attends to an encoder's output")
        self._tree: Any = rebuilt(cache)
        self._cache_dtype = getattr(cache, "kv_cache_dtype", None)
        if type(cache) is LowPrecisionCache:  # a paged layer converts its own tokens
            self._tree.__class__ = DynamicCache
        self._layer_paths = list(found.layers)
        layers = found.layers.values()
        self._empty = [(_no_tokens(layer.keys), _no_tokens(layer.values)) for layer in layers]
        self.windows = [window_of(layer) for layer in layers]
        self.spans = [AttentionSpan()] * len(layers)
        for path in found.layers:
            layer = node_at(self._tree, path)
            layer.keys = layer.values = None
            vars(layer).pop("cumulative_length", None)
        state = {path: tensor for path, tensor in found.fixed.items() if path[-1] != _COUNTER}
        for path, tensor in state.items():
            if tensor.shape[:1] != (1,):
                raise PagingError(f"its cache's {name_of(path)} has no row for each sequence")
            put(self._tree, path, None)
        self._counters = {path: found.fixed[path] for path in found.fixed.keys() - state.keys()}
        self._state_paths = list(state)
        self.state_names = list(map(name_of, state))
        self.initial_state = [torch.zeros_like(tensor) for tensor in state.values()]
        self._mode = invariant_mode_in_batch(steps.model)
        self._cache_name = steps.cache_name
        self._takes_positions = "position_ids" in steps.inputs  # None, if the model makes its own
        self._constants = {n: v for n, v in steps.inputs.items() if isinstance(v, _CONSTANTS)}

    def new_pages(self, pages: int, page_tokens: int) -> list[LayerPages]:
        def empty(like: Tensor) -> Tensor:
            return like.new_empty(pages, like.shape[1], page_tokens, like.shape[3])

        each = zip(self._empty, self.spans, strict=True)
        return [LayerPages(empty(keys), empty(values), span) for (keys, values), span in each]

    def forward(
        self, model: nn.Module, inputs: Inputs, layers: list[LayerPages], state: list[Tensor]
    ) -> Tensor:
        return self.run(model, PagedPass(inputs), layers, state)

    def run(
        self,
        model: nn.Module,
        current: PagedPass,
        layers: list[LayerPages],
        state: list[Tensor],
        masked_past: int = 0,
    ) -> Tensor:
        """A forward pass, in which the cache reports a length of `masked_past` tokens.

        A batch has no single length. The trial shows up to which length that leaves the logits
        unchanged.
        """
        before = rebuilt(self._tree)
        fixed = dict(zip(self._state_paths, state, strict=True))
        for path, tensor in fixed.items():
            put(before, path, tensor)
        cache = rebuilt(before)
        paged = [node_at(cache, path) for path in self._layer_paths]
        for layer, pages in zip(paged, layers, strict=True):
            mix_in(_PagedLayer, layer)
            layer.paging = _LayerPass(current, pages, masked_past, self._cache_dtype)
        cache.get_query_offset = cache.get_seq_length = lambda layer_idx=0: masked_past
        arguments = {**self._constants, "input_ids": current.inputs.tokens, self._cache_name: cache}
        if self._takes_positions:
            arguments["position_ids"] = current.inputs.positions
        with self._mode():
            outputs = model(**arguments, return_dict=True)
        if not any(value is cache for value in outputs.values()):
            raise PagingError("each step makes a new cache")
        del cache.get_query_offset, cache.get_seq_length
        for layer in paged:
            if layer.paging.updates != 1:
                raise PagingError("a layer of its cache is not written once in each step")
            del layer.paging
        keep_changes(before, cache, fixed | self._counters)
        return outputs.logits[:, -1]


def _no_tokens(heads: Tensor) -> Tensor:
    if heads.dim() != 4:
        raise PagingError("its keys are not divided into heads")
    return heads[:, :, :0].clone()


class _LayerPass:
    """What one layer does in one pass. `updates` counts its writes."""

    def __init__(
        self, current: PagedPass, pages: LayerPages, masked_past: int, dtype: torch.dtype | None
    ) -> None:
        self.masked_past, self.updates = masked_past, 0
        self._current, self._pages, self._dtype = current, pages, dtype

    def update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        current, pages, dtype = self._current, self._pages, self._dtype
        self.updates += 1
        if dtype is None:
            current.write(pages, keys, values)
        else:
            current.write(pages, store_heads(keys, dtype), store_heads(values, dtype))
        tokens = self.masked_past + keys.shape[2]
        all_keys = current.heads(pages, pages.keys, keys, tokens)
        return all_keys, current.heads(pages, pages.values, values, tokens)


class _PagedLayer:
    """A mixin whose methods replace those that grow a layer's tensors."""

    paging: _LayerPass

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        return self.paging.update(key_states, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.paging.masked_past + query_length, 0

    def get_seq_length(self) -> int:
        return self.paging.masked_past
