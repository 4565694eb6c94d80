"""Beam search: transformers' own loop, on a proxy for the model whose steps are graphs.

A cache with its own way of reordering leaves the search to transformers' loop on the model itself.
"""

import contextlib
import math
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers import Cache, DynamicLayer, EncoderDecoderCache
from transformers.utils import ModelOutput

from opdeck.accelerator.selection import mark_step
from opdeck.graphs.capture_state import device_capture_lock
from opdeck.graphs.guards.trace import is_library_function
from opdeck.inject.decode.stepping import Stepper

from . import cross_keys
from .call import Call, ModelProxy, Result
from .callbacks import fast_processors
from .kv_cache import length_of, split_cache
from .kv_cache.contents import contents_of
from .kv_cache.tree import name_of
from .steps import Steps

_LOOP = "_beam_search"


def search_beams(call: Call) -> Result:
    has_callbacks = call.runs_callers_code
    if reason := call.stock_reason(_LOOP) or _stock_reason(call, has_callbacks):
        return call.run_stock(_LOOP, reason)
    proxy, is_intact = _Beams(call, has_callbacks), False
    try:
        process = fast_processors(call.processors, has_callbacks)
        result = call.run_on(proxy, _LOOP, logits_processor=process)
        is_intact = True
    finally:
        proxy.leave(is_intact)
    return result


def _stock_reason(call: Call, has_callbacks: bool) -> str | None:
    usual = (Cache.reorder_cache, EncoderDecoderCache.reorder_cache)
    method = getattr(call.cache, "reorder_cache", None)
    if hasattr(call.model, "_reorder_cache") or getattr(method, "__func__", None) not in usual:
        return "beams on a cache of the model's own"
    parts = [half for half in split_cache(call.cache) if half is not None]
    parts += [layer for half in parts for layer in half.layers]
    methods = [method, DynamicLayer.reorder_cache, *(part.reorder_cache for part in parts)]
    if not all(map(is_library_function, methods)):
        return "a replaced reorder_cache"
    if has_callbacks and call.has_callers_cache and split_cache(call.cache)[1] is not None:
        return "a callback that may change one beam's keys of the encoder's output"
    return None


class _Ancestry:
    """For each two beams of an input, how many of their last tokens may differ in the cache."""

    def __init__(self, rows: int, beams: int) -> None:
        self._beams = beams
        # A float product may give other bits for two equal rows, so even the prompt may differ.
        self._apart = [
            [0 if beam == row % beams else math.inf for beam in range(beams)] for row in range(rows)
        ]

    @property
    def has_one_origin(self) -> bool:
        return not any(math.inf in row for row in self._apart)

    def follow(self, parents: list[int]) -> float:
        """Notes a reordering and the step after it. Returns how many last tokens it has to move."""
        beams, old = self._beams, self._apart
        self._apart = []
        for row, parent in enumerate(parents):
            first = row - row % beams
            others = parents[first : first + beams]
            apart = [old[parent][other % beams] + 1 for other in others]
            apart[row % beams] = 0
            self._apart.append(apart)
        return max(old[row][parent % beams] for row, parent in enumerate(parents))


class _Beams(ModelProxy):
    """Steps are eager until all beams of an input descend from one, which is usually at once.

    From then on they share the encoder's keys and all but their last tokens, so a reordering moves
    only those last tokens.
    """

    def __init__(self, call: Call, has_callbacks: bool) -> None:
        super().__init__(call)
        self._has_callbacks, self._is_cache_shared = has_callbacks, call.has_callers_cache
        self._ancestry = _Ancestry(len(call.ids), call.config.num_beams)
        self._stepper: Stepper | None = None
        self._obstacle: str | None = None

    def leave(self, is_intact: bool) -> None:
        if self._stepper is not None:
            self._stepper.leave(keep_cache=self._call.keeps_cache, is_intact=is_intact)
        if self._call.keeps_cache:
            cross_keys.give_each_row_its_own(self._call.cache)

    def _prefill(self, ids: Tensor, config: object, kwargs: dict[str, Any], **options: Any) -> Any:
        self._call.graphs.path = "one pass, for one token"
        cross_keys.compute_once(self._call)
        outputs = self._model._prefill(ids, config, kwargs, **options)
        self._steps = Steps(self._model, dict(kwargs), self._is_cache_shared)
        self._steps.advance(outputs)
        self._length = length_of(self._steps.cache) or 0
        return outputs

    def prepare_inputs_for_generation(self, ids: Tensor, **_: object) -> dict[str, Tensor]:
        return {"ids": ids}

    def __call__(self, ids: Tensor, return_dict: bool) -> SimpleNamespace:
        mark_step(ids.device)
        self._length += 1
        if self._stepper is not None:
            return SimpleNamespace(logits=self._stepper.several(ids, 1))
        reason = self._obstacle or "its beams had no common origin yet"
        self._call.graphs.path = f"the model's own steps, since {reason}"
        self._steps.prepare(ids)
        return SimpleNamespace(logits=self._steps.take())

    def _update_model_kwargs_for_generation(
        self, outputs: ModelOutput, kwargs: dict[str, Any], **_: object
    ) -> dict[str, Any]:
        return kwargs  # the steps have their own

    def _get_top_k_continuations(self, **arguments: Any) -> tuple[Tensor, ...]:
        call = self._call
        # Another thread's capture may hold a device's generator.
        draws_on_device = call.config.do_sample and not call.ids.is_cpu
        with device_capture_lock if draws_on_device else contextlib.nullcontext():
            chosen = self._model._get_top_k_continuations(**arguments)
        if call.group is not None and (call.config.do_sample or self._has_callbacks):
            return tuple(map(call.group.broadcast, chosen))  # one rank may have drawn otherwise
        return chosen

    def _reorder_cache(self, cache: Cache, rows: Tensor) -> Cache:
        moved = self._ancestry.follow(rows.tolist())
        if self._stepper is None:
            self._reorder_before_graphs(rows)
        elif self._is_cache_shared:  # whoever else holds it may have changed any token
            self._stepper.reorder(rows)
        elif moved:
            self._stepper.reorder(rows, int(max(self._length - moved, 0)))
        return self._steps.cache

    def _reorder_before_graphs(self, rows: Tensor) -> None:
        """The cache's own code does it, which shows whether a graph's would do the same."""
        call, cache = self._call, self._steps.cache
        before = contents_of(cache).fixed
        split_cache(cache)[0].reorder_cache(rows)
        has_one_origin = self._ancestry.has_one_origin
        are_alike = has_one_origin and len(rows) == call.config.num_beams
        cross_keys.reorder(cache, rows, are_alike=are_alike)
        for path, tensor in contents_of(cache).fixed.items():
            if tensor is before.get(path) and tensor.numel() > 1:
                self._obstacle = f"its cache's {name_of(path)} does not move with the beams"
        if self._obstacle is None and has_one_origin:
            limit, group = call.config.max_length, call.group
            self._stepper = Stepper(
                self._steps,
                call.graphs,
                max_length=limit,
                has_callbacks=self._has_callbacks,
                group=group,
            )
