"""Gives each next token's logits: from a graph where one is safe, or else from the model."""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from opdeck.graphs.cache import GraphCache, Graphs
from opdeck.graphs.capture import CaptureError, capture_errors, require_same
from opdeck.graphs.guards.trace import Trace
from opdeck.graphs.obstacles import may_replay
from opdeck.inject.families.family import Decoding

if TYPE_CHECKING:  # they import transformers
    from .decoder import Decoder, Request
    from .kv_cache import Loan

# A capture costs as much as this many steps of the model's own, or more.
_FEWEST_STEPS = 8
# What a rank is about to do. A positive number is the capacity of the graph that it would replay.
_NO_GRAPH, _TRACE, _CAPTURE = -2, -1, 0


class _Entry(NamedTuple):
    """A way onto a graph: an idle one, or else a new one with room for `capacity` tokens."""

    request: "Request"
    decoder: "Decoder | None"
    capacity: int
    needs_trace: bool


class Stepper:
    """`kwargs` are transformers' for the next step. They fall behind while a graph runs.

    Before a first capture, one step of the model's own is traced. That shows whether a graph may
    stand for the step, and what the graph's guard must watch. With `watch`, a caller's code runs
    between the steps, so the guard is asked at each.
    """

    def __init__(
        self,
        model: Any,
        family: Decoding,
        graphs: Graphs,
        kwargs: dict[str, Any],
        *,
        max_length: int | None,
        watch: bool,
        is_callers_cache: bool,
    ) -> None:
        self._model, self._family, self._graphs, self.kwargs = model, family, graphs, kwargs
        self._max_length = math.inf if max_length is None else max_length
        self._watch, self._is_callers_cache = watch, is_callers_cache
        self.cache_name = "cache" if "cache" in kwargs else "past_key_values"
        self.team: Any = getattr(vars(model).get("generate"), "team", None)  # of a split model
        self._decoder: Decoder | None = None
        self._loan: Loan | None = None
        self._lock = threading.RLock()  # another thread may recall the caller's cache
        self._may_enter, self._has_traced = True, False
        self._foreign: str | None = None  # what the traced step ran
        self._steps_behind = 0

    def __call__(self, ids: Tensor) -> Tensor:
        with self._lock:
            if self._decoder is not None and (logits := self._replay(ids)) is not None:
                return logits
        for _ in range(self._steps_behind):
            self.kwargs = self._update_kwargs({}, self.kwargs)
        self._steps_behind = 0
        if not self._may_enter:
            return self._own_step(self._inputs(ids))

        self._may_enter = False
        with (trace := Trace()).recording():
            inputs = self._inputs(ids)
        entry = self._find(inputs, ids.shape[1])
        if self.team is not None:
            entry = self._as_on_every_rank(entry)
        if isinstance(entry, str):
            reason = entry
        elif entry.needs_trace:
            return self._traced_step(entry.request, inputs, trace)
        else:
            try:
                return self._enter(entry, inputs)
            except CaptureError as error:
                self.leave(keep_cache=True, is_sound=False)
                self._graph_cache.fail(entry.request.key, reason := str(error))
        self._graphs.path = f"the model's own steps, since {reason}"
        return self._own_step(inputs)

    def advance(self, outputs: Any) -> None:
        # Kept for the steps that a graph takes: a callback may replace the method meanwhile.
        self._update_kwargs = partial(
            self._model._update_model_kwargs_for_generation,
            is_encoder_decoder=self._model.config.is_encoder_decoder,
        )
        self.kwargs = self._update_kwargs(outputs, self.kwargs)

    def leave(self, *, keep_cache: bool, is_sound: bool = True) -> None:
        with self._lock:
            decoder, self._decoder = self._decoder, None
            if self._loan is not None:
                self._loan.end()
                self._loan = None
            if decoder is not None and keep_cache:
                decoder.give_back(self.kwargs[self.cache_name])
            if decoder is not None and is_sound:
                self._graph_cache.put(decoder)

    def _inputs(self, ids: Tensor) -> dict[str, Any]:
        return self._model.prepare_inputs_for_generation(ids, next_sequence_length=1, **self.kwargs)

    def _own_step(self, inputs: dict[str, Any]) -> Tensor:
        outputs = self._model(**inputs, return_dict=True)
        self.advance(outputs)
        return outputs.logits[:, -1]

    def _traced_step(self, request: "Request", inputs: dict[str, Any], trace: Trace) -> Tensor:
        with trace.recording():
            logits = self._own_step(inputs)
        self._graphs.cache(self._model).add_trace(self._model, request.key, trace)
        self._may_enter = self._has_traced = True
        self._foreign = trace.foreign
        self._graphs.path = "the model's own steps, since it ended before a capture"
        return logits

    def _replay(self, ids: Tensor) -> Tensor | None:
        """The logits from the graph, or None after leaving it."""
        assert self._decoder is not None
        if self._watch and not (may_replay() and self._graph_cache.holds(self._model)):
            self._step_aside("it changed while decoding")
        elif self._decoder.length == self._decoder.capacity:
            self.leave(keep_cache=True)
            self._may_enter, self._has_traced = True, False
        else:
            self._steps_behind += 1
            return self._decoder.step(ids[:, -1:])
        return None

    def _step_aside(self, reason: str) -> None:
        self.leave(keep_cache=True)
        self._graphs.path = f"the model's own steps, since {reason}"

    def _enter(self, entry: _Entry, inputs: dict[str, Any]) -> Tensor:
        from .kv_cache import Loan

        if entry.decoder is None:
            logits = self._capture(entry, inputs)
        else:
            self._decoder = entry.decoder
            entry.decoder.load(entry.request)
            logits = entry.decoder.step(entry.request.tokens)
        self._steps_behind = 1
        self._graphs.path = "a graph for each step"
        if self._is_callers_cache:
            recall = partial(self._step_aside, "its cache was used while decoding")
            self._loan = Loan(self.kwargs[self.cache_name], recall)
        return logits

    def _capture(self, entry: _Entry, inputs: dict[str, Any]) -> Tensor:
        from .decoder import Decoder
        from .kv_cache import unchanging

        model, request = self._model, entry.request
        # Elsewhere, attention over a padded cache sums in another order than the model's own.
        own_logits = None
        if request.tokens.is_cpu:
            unchanged = {**inputs, self.cache_name: unchanging(inputs[self.cache_name])}
            own_logits = model(**unchanged, return_dict=True).logits[:, -1]
        with capture_errors():
            decoder = self._decoder = Decoder(request, entry.capacity)
            decoder.load(request)
            # On a cache of fixed size it also runs what the model's own steps reach only later.
            with (trace := Trace()).recording():
                eager_logits = decoder.step_eagerly(model, request)
            self._graph_cache.add_trace(model, request.key, trace)
            logits = decoder.capture(model, request)
        # Only now, since every rank must take all of the steps above.
        if trace.foreign is not None:
            raise CaptureError(f"it runs {trace.foreign}")
        require_same(logits, eager_logits, "the same step's, run eagerly")
        if own_logits is not None:
            require_same(logits, own_logits, "the model's")
        decoder.length += 1
        return logits

    def _find(self, inputs: dict[str, Any], length: int) -> _Entry | str:
        """The way onto a graph, or why there is none."""
        from .decoder import Request
        from .kv_cache import is_ordinary

        if reason := self._obstacle(length, is_ordinary, inputs.get(self.cache_name)):
            return reason
        request = Request(inputs, self.cache_name, self._family.masks_memory)
        if reason := request.obstacle:
            return reason
        self._graph_cache: GraphCache = self._graphs.cache(self._model)
        cache, key = self._graph_cache, request.key
        steps = int(min(max(self._max_length - length, 1), 1 << 30))
        least, usual = _capacities(request.length, steps, len(request.tokens))
        if decoder := cache.take(key, lambda idle: least <= idle.capacity <= 8 * usual):
            return _Entry(request, decoder, usual, needs_trace=False)
        if self._has_traced:
            if self._foreign is not None:
                return f"it runs {self._foreign}"
            if not cache.is_traced(key):
                return "it changed while decoding"
        elif reason := cache.obstacle(self._model, key):
            return reason
        elif max(steps, cache.sightings[key]) < _FEWEST_STEPS:
            cache.sightings[key] += steps
            return "too few tokens are left to repay a capture"
        return _Entry(request, None, usual, needs_trace=not cache.is_traced(key))

    def _as_on_every_rank(self, entry: _Entry | str) -> _Entry | str:
        """A capture runs the collectives too, so the ranks make theirs together or not at all."""
        if isinstance(entry, str):
            own = _NO_GRAPH
        elif entry.decoder is not None:
            own = entry.decoder.capacity
        else:
            own = _TRACE if entry.needs_trace else _CAPTURE
        plans = {plan for (plan,) in self.team.exchange([own])}
        if isinstance(entry, str) or len(plans) == 1:
            return entry
        if _NO_GRAPH in plans:
            return "another rank's model gets no graph"
        return entry._replace(decoder=None, needs_trace=_TRACE in plans)

    def _obstacle(self, length: int, is_ordinary: Callable[[Any], bool], cache: Any) -> str | None:
        config, family = self._model.config.get_text_config(decoder=True), self._family
        restart = getattr(config, family.restarts_past or "", None)
        if restart and length <= restart + 1 < self._max_length:
            return f"the model starts its cache anew after {restart} tokens"
        if config._attn_implementation != family.attention:
            return f"its attention is {config._attn_implementation!r}"
        if not is_ordinary(cache):
            return f"its cache is a {type(cache).__name__} that a graph cannot hold"
        return None if may_replay() else "autocast, a mode or a global hook is at work"


def _capacities(length: int, steps: int, batch: int) -> tuple[int, int]:
    """The least room worth entering, and what a new cache gets: more for more, as a list does."""
    granule = max(32, 256 // batch)
    usual = length + min(steps, max(2 * granule, min(length, 1024), length // 4))
    return length + min(steps, granule), usual + -usual % granule
