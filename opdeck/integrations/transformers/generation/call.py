"""One call of `generate`, as it reaches a decoding loop."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.generation import BaseStreamer
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.utils import ModelOutput

from opdeck.graphs.cache import Graphs
from opdeck.graphs.guards.trace import user_callee
from opdeck.inject.decode.decoder import Decoder
from opdeck.parallel.ranks.group import TensorParallelGroup

from .callbacks import is_self_contained, is_stock_streamer
from .kv_cache.low_precision import REPLACED_CACHE, cache_dtype_error, is_unused_low_precision
from .steps import BETWEEN_STEPS, is_overridden

Result: TypeAlias = Tensor | ModelOutput

_STOCK_SETTINGS = ("output_attentions", "output_hidden_states", "cache_implementation")


@dataclass
class Call:
    graphs: Graphs[Decoder]
    group: TensorParallelGroup | None
    given: dict[str, Any]  # the caller's keywords, some of which `generate` hands to no custom loop
    model: PreTrainedModel
    ids: Tensor
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: GenerationConfig
    kwargs: dict[str, Any]  # the model's

    @property
    def streamer(self) -> BaseStreamer | None:
        return self.given.get("streamer")

    @property
    def cache_name(self) -> str:
        return next((name for name in ALL_CACHE_NAMES if name in self.kwargs), ALL_CACHE_NAMES[0])

    @property
    def cache(self) -> Any:
        return self.kwargs.get(self.cache_name)

    @property
    def has_callers_cache(self) -> bool:
        is_given = any(self.given.get(name) is not None for name in ALL_CACHE_NAMES)
        return getattr(self.cache, "_is_user_defined", is_given)

    @property
    def keeps_cache(self) -> bool:
        return self.config.return_dict_in_generate or self.has_callers_cache

    @property
    def runs_callers_code(self) -> bool:
        """Whether a callback is user code, which may change the model between two tokens."""
        if self.streamer is not None and not is_stock_streamer(self.streamer):
            return True
        callbacks = [self.processors, self.criteria, *self.processors, *self.criteria]
        return not all(map(is_self_contained, callbacks))

    def stock_reason(self, loop: str) -> str | None:
        """Why transformers' loop of that name must run on the model itself, or None."""
        for name in _STOCK_SETTINGS:
            if getattr(self.config, name, None) not in (None, False, "dynamic"):
                return name
        if not self.config.use_cache:
            return "use_cache=False"
        function = getattr(type(self.model), loop)
        if function is not getattr(GenerationMixin, loop):
            return f"a {loop} of the model's own"
        # Our loops call a model's own for each token, as transformers' do.
        called = [name for name in BETWEEN_STEPS if is_overridden(self.model, name)]
        replaced = user_callee(function, self.model, besides=called)
        return None if replaced is None else f"a replaced {replaced}"

    def note_stock(self, reason: str) -> None:
        self.graphs.path = f"transformers' loop, for {reason}"

    def run_stock(self, loop: str, reason: str, **options: object) -> Result:
        try:
            result = self.run_on(self.model, loop, **options)
        finally:  # afterwards, since the model may have been its own assistant
            self.note_stock(reason)
        if self.config.use_cache and is_unused_low_precision(self.cache):
            raise cache_dtype_error(REPLACED_CACHE)
        return result

    def run_on(self, model: object, loop: str, **options: object) -> Result:
        """Runs transformers' loop of that name, on the model or on a `ModelProxy`."""
        arguments = {
            "logits_processor": self.processors,
            "stopping_criteria": self.criteria,
            "generation_config": self.config,
        }
        function = getattr(type(self.model), loop)
        return function(model, self.ids, **arguments | options, **self.kwargs)


class ModelProxy:
    """Takes the model's place in one of transformers' loops, and forwards all else to it."""

    def __init__(self, call: Call) -> None:
        self._call, self._model = call, call.model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)
