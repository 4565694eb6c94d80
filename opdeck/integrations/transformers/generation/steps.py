"""A model's eager decoding steps, as transformers takes them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.utils import ModelOutput

from opdeck.graphs.guards.check import Recording
from opdeck.graphs.guards.trace import is_library_function
from opdeck.inject.decode.decoder import DecodeRequest
from opdeck.integrations.transformers.obstacles import graph_obstacle

from .kv_cache import cache_obstacle, checkpoint, length_of, split_cache
from .kv_cache.low_precision import REPLACED_CACHE, LowPrecisionCache, cache_dtype_error
from .requests import StepRequest

BETWEEN_STEPS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


class Steps:
    """Implements `inject.decode.eager_steps.EagerSteps`.

    `kwargs` are the model arguments of `generate` for the next step. They are not updated while a
    graph runs, and catch up when an eager step needs them.

    A model may override the methods in `BETWEEN_STEPS`. Its code can do anything at any length, so
    it then runs for each token, beside the graph.
    """

    def __init__(self, model: PreTrainedModel, kwargs: dict[str, Any], is_shared: bool) -> None:
        self.model, self.kwargs = model, kwargs
        self._is_cache_shared = is_shared  # with the caller, who may look at it between two tokens
        own = [name for name in BETWEEN_STEPS if is_overridden(model, name)]
        self._has_own_update, self.is_predictable = BETWEEN_STEPS[1] in own, not own
        self.runs_user_code = not all(is_library_function(getattr(model, name)) for name in own)
        self._is_prepared, self._count, self._steps_behind = False, 1, 0
        self._idle_masks: dict[str, None] = {}  # they hide nothing, and so are left out
        self._padded_layers: list[CacheLayerMixin] = []
        self._keep_update()

    @property
    def cache_name(self) -> str:
        names = (name for name in ALL_CACHE_NAMES if self.kwargs.get(name) is not None)
        return next(names, ALL_CACHE_NAMES[0])

    @property
    def cache(self) -> Any:
        return self.kwargs.get(self.cache_name)

    @property
    def positions(self) -> float:
        return stated_positions(self.model) or math.inf

    def obstacle(self) -> str | None:
        return graph_obstacle(self.model)

    def adopt(self, kwargs: dict[str, Any], count: int) -> None:
        """Takes the arguments of a loop that updates them itself, for a step of `count` tokens."""
        self.kwargs, self._steps_behind = dict(kwargs), 1 - count

    def prepare(self, ids: Tensor, count: int = 1) -> None:
        if self._is_prepared:
            return
        self._catch_up(self._steps_behind + count - 1)
        prepare = self.model.prepare_inputs_for_generation
        self.inputs: dict[str, Any] = prepare(ids, next_sequence_length=count, **self.kwargs)
        self._is_prepared, self._count, self._ids_length = True, count, ids.shape[1]

    def take(self, recording: Recording = nullcontext) -> Tensor:
        for layer in self._padded_layers:  # with such a cache, transformers always makes the mask
            layer.is_compileable = True
        try:
            with recording():
                outputs = self.model(**self.inputs | self._idle_masks, return_dict=True)
        finally:
            for layer in self._padded_layers:
                del layer.is_compileable
        with nullcontext() if self._has_own_update else recording():
            self.advance(outputs)
        return outputs.logits[:, -self._count :]

    def advance(self, outputs: ModelOutput) -> None:
        """Updates `kwargs` from the outputs of an eager pass."""
        self._keep_update()
        self._output_class = type(outputs)
        self._cache_fields = [name for name in ALL_CACHE_NAMES if name in outputs]
        was_low_precision = isinstance(self.cache, LowPrecisionCache)
        self.kwargs, self._is_prepared = self._update_kwargs(outputs, self.kwargs), False
        if was_low_precision and not isinstance(self.cache, LowPrecisionCache):
            raise cache_dtype_error(REPLACED_CACHE)

    def _keep_update(self) -> None:
        """Binds the method now, since a callback may replace it while a graph takes the steps."""
        self._update_kwargs = partial(
            self.model._update_model_kwargs_for_generation,
            is_encoder_decoder=self.model.config.is_encoder_decoder,
        )

    def _catch_up(self, steps: int) -> None:
        for _ in range(steps):
            self.kwargs = self._update_kwargs({}, self.kwargs)
        self._steps_behind = 0

    def request(self, most_tokens: int) -> DecodeRequest | str:
        cache = self.cache
        if reason := cache_obstacle(cache, most_tokens):
            return reason
        if self._is_cache_shared and isinstance(cache, list):
            return "its caller holds its cache, a list whose use cannot be seen"
        if not any(value is cache for value in self.inputs.values()):
            return "a step does not take its cache"
        length = length_of(cache) or self._ids_length - self._count
        request = self._request = StepRequest(
            self.model,
            self.inputs,
            cache,
            length,
            most_tokens=most_tokens,
            is_cache_shared=self._is_cache_shared,
            are_outputs_read=self._has_own_update,
        )
        self._cache_facts = _facts_of(cache) if most_tokens > 1 or not self.is_predictable else {}
        return request.obstacle(self._count) or request

    def next_request(
        self, ids: Tensor, count: int, length: int, recall: Callable[[], None]
    ) -> DecodeRequest | None:
        cache = self.cache
        with self._cache_proxy(length, recall) as proxy:
            self.prepare(ids, count)
        self.inputs = _replaced(self.inputs, proxy, cache)
        return self._request.followed_by(self.inputs, length, count)

    def follow(self, logits: Tensor, length: int, recall: Callable[[], None]) -> None:
        self._is_prepared = False
        if not self._has_own_update:
            self._steps_behind += 1
            return
        with self._cache_proxy(length, recall) as proxy:
            fields = dict.fromkeys(self._cache_fields, proxy)
            outputs = self._output_class(logits=logits.clone(), **fields)
            self.kwargs = self._update_kwargs(outputs, self.kwargs)

    @contextmanager
    def _cache_proxy(self, length: int, recall: Callable[[], None]) -> Iterator["_CacheProxy"]:
        cache = self.cache
        proxy = _CacheProxy(cache, length, self._cache_facts, recall)
        self.kwargs = _replaced(self.kwargs, cache, proxy)
        try:
            yield proxy
        finally:
            self.kwargs = _replaced(self.kwargs, proxy, cache)

    def reorder(self, rows: Tensor) -> None:
        split_cache(self.cache)[0].reorder_cache(rows)

    def drop_last(self, count: int) -> None:
        self.cache.crop(-count)

    def stop_waiting(self) -> bool:
        """Checks once whether a mask hides anything, where transformers does at each step."""
        own, cross = split_cache(self.cache)
        layers = getattr(own, "layers", [])
        for name in ("attention_mask", "decoder_attention_mask"):
            if (mask := self.inputs.get(name)) is None:
                continue
            if not (self.is_predictable and isinstance(mask, Tensor)):
                return False
            if mask.dim() == 2 and mask.all():
                self._idle_masks[name] = None
            elif cross is None:
                self._padded_layers = [layer for layer in layers if not layer.is_compileable]
            else:
                return False
        return True

    def checkpoint(self) -> Callable[[], None]:
        return checkpoint(self.cache)


def stated_positions(model: PreTrainedModel) -> int | None:
    """The context length in the model's config, if it has one."""
    stated = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    return stated if isinstance(stated, int) and stated > 0 else None


def is_overridden(model: PreTrainedModel, name: str) -> bool:
    return getattr(getattr(model, name), "__func__", None) is not getattr(GenerationMixin, name)


def _replaced(arguments: dict[str, Any], old: object, new: object) -> dict[str, Any]:
    return {name: new if value is old else value for name, value in arguments.items()}


def _facts_of(cache: object) -> dict[str, Any]:
    """What stays true of a cache from step to step, and transformers asks of it."""
    names = (name for name in ("is_compileable", "is_linear") if hasattr(cache, name))
    facts = {name: getattr(cache, name) for name in names}
    return facts | {"is_true": bool(cache)}


class _CacheProxy:
    """Takes the place of a cache whose tokens are in a graph's.

    It knows its length and a few constant facts. Any other use calls `recall`, which brings the
    tokens back.
    """

    _cache: Any
    _length: int
    _recall: Callable[[], None]
    is_true: bool

    def __init__(
        self, cache: object, length: int, facts: dict[str, Any], recall: Callable[[], None]
    ) -> None:
        vars(self).update(facts, _cache=cache, _length=length, _recall=recall)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._cache)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def __bool__(self) -> bool:
        return self.is_true

    def _recalled(self) -> Any:
        self._recall()
        return self._cache

    def __getattr__(self, name: str) -> object:
        return getattr(self._recalled(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._recalled(), name, value)

    def __len__(self) -> int:
        return len(self._recalled())

    def __getitem__(self, index: int) -> object:
        return self._recalled()[index]
