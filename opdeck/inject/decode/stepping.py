"""Computes each next token's logits: from a graph where that is safe, or else eagerly."""

import math
import threading
from collections.abc import Callable, Hashable
from functools import partial

from torch import Tensor

from opdeck.graphs.cache import GraphCache, Graphs
from opdeck.graphs.capture import CaptureError
from opdeck.graphs.guards.trace import Trace
from opdeck.graphs.modes import may_replay
from opdeck.parallel.ranks.group import TensorParallelGroup

from .capturing import MODE_IS_ACTIVE, MODEL_CHANGED, capture_step, examine_step
from .decoder import Decoder, DecodeRequest
from .eager_steps import EagerSteps
from .entries import ANY_LENGTH, Entry, Plan, as_on_every_rank, capacities

# A capture costs as much as this many eager steps, or more.
_FEWEST_STEPS = 8
_TOO_FEW = "too few tokens are left to repay a capture"
# A step of several tokens gets a graph once that number has come up so often. Padding to fewer
# sizes would change the bits of a float product.
_STEPS_BEFORE_CAPTURE = 3


class Stepper:
    """Serves one batch, from its first generated token to its last.

    If no graph's conditions hold at a step, that step runs eagerly. If the next two miss as well,
    the last of them gets a new graph on the same cache. A model that misses at every step stays
    eager after two captures.

    Args:
        steps: The model's eager steps, after the prefill.
        graphs: The model's graphs. Their `path` is kept up to date.
        max_length: The length at which decoding ends at the latest, which sizes the KV cache.
        has_callbacks: Whether user code runs between the steps. The guard is then checked at each.
            Otherwise a change that another thread makes counts from the next call.
        group: The ranks of a tensor-parallel model, which all take the same steps.
        runs_ahead: Whether a step may be launched before the host knows that it is needed. That
            takes the same checks as a graph, since nothing must notice a step that is undone.
        most_tokens: The most tokens in one step. If that is more than one, as many can be dropped
            from the cache again.
    """

    def __init__(
        self,
        steps: EagerSteps,
        graphs: Graphs[Decoder],
        *,
        max_length: int | None,
        has_callbacks: bool,
        group: TensorParallelGroup | None,
        runs_ahead: bool = False,
        most_tokens: int = 1,
    ) -> None:
        self._steps, self._model, self._graphs = steps, steps.model, graphs
        self._max_length = math.inf if max_length is None else max_length
        self._has_callbacks, self._group = has_callbacks, group
        self._decoder: Decoder | None = None
        self._end_loan: Callable[[], None] | None = None
        self._lock = threading.RLock()  # another thread may recall the caller's cache
        self._may_enter, self._has_traced, self._has_entered = True, False, False
        self._may_wait = False  # one step fits no graph, but the next may
        self._refusal: str | None = None  # the obstacle that an examined step showed
        self._has_missed = False  # the conditions of the graphs fail at this step
        self._misses = 0  # such steps in a row
        self._most_tokens = most_tokens
        self._runs_ahead, self._is_ahead = runs_ahead and not steps.runs_user_code, False
        self._ahead_until = 0.0  # the length up to which a step can be undone

    def __call__(self, ids: Tensor) -> Tensor:
        """The logits after the last of these tokens, which alone is not in the cache yet."""
        return self.several(ids, 1)[:, 0]

    def several(self, ids: Tensor, count: int) -> Tensor:
        """The logits after each of the last `count` tokens. The next step may overwrite them."""
        with self._lock:
            if self._has_callbacks:
                self.check_guard()
            if self._decoder is not None and (logits := self._replay(ids, count)) is not None:
                return logits
        if not self._may_enter or self._is_ahead or count > self._most_tokens:
            self._steps.prepare(ids, count)
            if self._is_ahead:
                self._take_back = self._steps.checkpoint()
            return self._steps.take()

        self._may_enter, self._ahead_until = False, 0
        length, trace = ids.shape[1], self._prepare_traced(ids, count)
        entry = self._find_entry(length)
        if self._group is not None:
            entry, self._may_enter = as_on_every_rank(entry, self._may_enter, self._group)
        if isinstance(entry, str):
            # A single eager step between two replays does not count as a fallback.
            if not (self._may_enter and self._has_entered):
                self._note_fallback(entry)
            if self._runs_ahead and not self._may_enter:
                return self._step_without_graph(length, trace)
            return self._steps.take()
        if entry.plan == Plan.TRACE:
            logits = self._examined_step(self._graph_cache, entry.request.key, trace)
            self._may_enter = self._has_traced = True
            self._note_fallback(self._refusal or "it ended before a capture")
            return logits
        try:
            from_graph = self._enter(entry)
        except CaptureError as error:
            self.leave(keep_cache=True, is_intact=False)
            self._graph_cache.fail(entry.request.key, str(error))
            self._note_fallback(str(error))
            return self._steps.take()
        if from_graph is None:
            return self.several(ids, count)
        self._allow_running_ahead(entry.request, length)
        return from_graph

    def reorder(self, rows: Tensor, start: int = 0) -> None:
        """Row `i` of the cache becomes row `rows[i]`. Their first `start` tokens are equal."""
        with self._lock:
            if self._decoder is None:
                self._steps.reorder(rows)
            else:
                self._decoder.reorder(rows, start)

    def drop_last(self, count: int) -> None:
        """Drops the last `count` tokens from the cache. The next step needs new arguments."""
        with self._lock:
            if self._decoder is not None and count > self._most_tokens:
                self._leave_for_now()
            if self._decoder is None:
                self._steps.drop_last(count)
            else:
                self._decoder.drop_last(count)

    @property
    def length(self) -> int | None:
        """How many tokens its graph's cache holds, or None if it is on no graph."""
        return None if self._decoder is None else self._decoder.length

    def check_guard(self) -> None:
        """Leaves the graph if the model has changed."""
        with self._lock:
            if self._decoder and not (may_replay() and self._graph_cache.holds(self._model)):
                self._fall_back(MODEL_CHANGED)

    def can_run_ahead(self, length: int) -> bool:
        """Whether the step for ids of that length could be undone."""
        if self._decoder is not None and self._decoder.length == self._decoder.capacity:
            return False
        return self._runs_ahead and length < self._ahead_until

    def run_ahead(self, ids: Tensor) -> tuple[Tensor, Callable[[], None]]:
        """The next logits, and a function that undoes their step if decoding ended before it."""
        self._is_ahead = True
        try:
            return self(ids), self._take_back
        finally:
            self._is_ahead = False

    def leave(self, *, keep_cache: bool, is_intact: bool = True) -> None:
        """Leaves the graph, if it is on one.

        With `keep_cache`, the tokens go back to the model's own cache. A decoder that `is_intact`,
        since no error has interrupted it, is kept for the next call.
        """
        with self._lock:
            decoder, self._decoder = self._decoder, None
            if self._end_loan is not None:
                self._end_loan()
                self._end_loan = None
            if decoder is not None and keep_cache:
                decoder.give_back(self._request)
            if decoder is not None and is_intact:
                self._graph_cache.put(decoder)

    def _leave_for_now(self) -> None:
        self.leave(keep_cache=True)
        self._may_enter, self._has_traced, self._ahead_until = True, False, 0

    def _step_without_graph(self, length: int, trace: Trace) -> Tensor:
        """An eager step, which also finds out whether later ones may run ahead of the host."""
        is_worth_it = self._max_length - length >= _FEWEST_STEPS and self._refusal is None
        if not (is_worth_it and may_replay()) or self._steps.obstacle():
            return self._steps.take()
        if isinstance(request := self._steps.request(1), str):
            return self._steps.take()
        cache = self._graphs.cache(self._model)
        if cache.is_verified(request.key):
            logits = self._steps.take()
        else:
            logits = self._examined_step(cache, request.key, trace)
            self._may_enter = self._refusal is None and not cache.is_verified(request.key)
        if cache.is_verified(request.key) and self._steps.stop_waiting():
            self._allow_running_ahead(request, length)
        return logits

    def _allow_running_ahead(self, request: DecodeRequest, length: int) -> None:
        """It stops at the model's last position, past which a needless step would raise."""
        self._ahead_until = length + self._steps.positions - request.length

    def _prepare_traced(self, ids: Tensor, count: int) -> Trace:
        """Prepares the step, and returns the trace of the part of that which a graph would skip."""
        with (trace := Trace(allows_user_code=True)).recording():
            self._steps.prepare(ids, count)
        if trace.unsupported is None or self._steps.is_predictable:
            return trace
        self._runs_ahead = False  # that code runs beside the graph, and would see a step too many
        return Trace(allows_user_code=True)

    def _examined_step(self, cache: GraphCache[Decoder], key: Hashable, trace: Trace) -> Tensor:
        """Examines a step that is needed anyway, since user code could count an extra one."""
        model, self._examined_key = self._model, key
        current = partial(self._graphs.cache, model)
        logits, self._refusal = examine_step(model, key, self._steps.take, trace, cache, current)
        return logits

    def _replay(self, ids: Tensor, count: int) -> Tensor | None:
        """The logits from a graph, or None after leaving the decoder."""
        decoder, steps = self._decoder, self._steps
        assert decoder is not None
        if decoder.length + count > decoder.capacity or count > self._most_tokens:
            self._leave_for_now()
            return None
        if self._most_tokens == 1 and steps.is_predictable:
            decoder.feed_token(ids[:, -1:])
        else:
            request = steps.next_request(ids, count, decoder.length, self._recall)
            if steps.runs_user_code:
                self.check_guard()
            if self._decoder is None:
                return None
            if request is None:
                self._leave_for_now()
                self._may_wait = True
                return None
            decoder.feed(request)
        if self._is_ahead:
            self._take_back = decoder.checkpoint()
        if (logits := self._step(decoder, count)) is not None:
            steps.follow(logits, decoder.length, self._recall)
        return logits

    def _step(self, decoder: Decoder, count: int) -> Tensor | None:
        """Replays a graph, or leaves the decoder if it has none for this step.

        If the model's Python takes a new branch, its eager steps are examined again. So a branch
        that lasts for only a step or two, as at the end of a chunk, costs no capture.
        """
        if (logits := decoder.step(count)) is not None:
            self._misses = 0
            return logits
        if decoder.has_graph(count):
            if self._misses == 0:
                self._graph_cache.forget(decoder.key)
            self._has_missed, self._misses = True, self._misses + 1
        self._leave_for_now()
        return None

    def _recall(self) -> None:
        self._fall_back("its cache was used while decoding")

    def _fall_back(self, reason: str) -> None:
        self.leave(keep_cache=True)
        self._ahead_until = 0
        self._note_fallback(reason)

    def _note_fallback(self, reason: str) -> None:
        self._graphs.path = f"the model's own steps, since {reason}"

    def _enter(self, entry: Entry) -> Tensor | None:
        """Takes the step on a graph. None if the decoder's graphs are all for other positions."""
        request = self._request = entry.request
        if entry.decoder is not None and entry.plan == Plan.REPLAY:
            self._decoder = entry.decoder
            entry.decoder.load(request)
            if (logits := self._step(entry.decoder, request.tokens.shape[1])) is None:
                return None
        else:
            logits, self._misses = self._capture(entry), 0
        self._graphs.path, self._has_entered = "a graph for each step", True
        self._end_loan = request.lend_cache(self._recall)
        self._steps.follow(logits, request.length + request.tokens.shape[1], self._recall)
        return logits

    def _capture(self, entry: Entry) -> Tensor:
        def load_decoder() -> Decoder:
            decoder = entry.decoder or entry.request.new_decoder(entry.capacity)
            decoder.feed(entry.request)
            self._decoder = decoder  # which has the cache's tokens if the capture fails
            decoder.load(entry.request)
            return decoder

        count, is_sharded = entry.request.tokens.shape[1], self._group is not None
        cache = self._graph_cache
        logits = capture_step(self._model, entry.request, count, load_decoder, cache, is_sharded)
        assert self._decoder is not None
        self._decoder.length += count
        return logits

    def _find_entry(self, length: int) -> Entry | str:
        """How to get onto a graph, or why not. It sets `_may_enter` if a later step could."""
        may_wait, self._may_wait = self._may_wait, False
        has_missed, self._has_missed = self._has_missed, False
        if not may_replay():
            return MODE_IS_ACTIVE
        if isinstance(request := self._steps.request(self._most_tokens), str):
            self._may_enter = may_wait
            return request
        cache = self._graph_cache = self._graphs.cache(self._model)
        key, count = request.key, request.tokens.shape[1]
        steps = int(min(max(self._max_length - length, 1), ANY_LENGTH))
        least, usual, most = capacities(request, self._most_tokens, steps)
        decoder = cache.take(key, lambda idle: least <= idle.capacity <= most)
        if decoder is not None and decoder.has_graph(count) and not has_missed:
            decoder.feed(request)
            return Entry(request, decoder, usual, Plan.REPLAY)
        if decoder is not None and decoder.is_never_reused(count):
            reason: str | None = "its Python takes a new value from the position at each step"
        else:
            reason = self._reason_against_capture(request, steps)
            self._may_enter |= has_missed and reason == _TOO_FEW  # the next may have its graph
        if reason is None and cache.is_verified(key):
            return Entry(request, decoder, usual, Plan.CAPTURE)
        if decoder is not None:
            cache.put(decoder)
        return reason or Entry(request, None, usual, Plan.TRACE)

    def _reason_against_capture(self, request: DecodeRequest, steps: int) -> str | None:
        cache, key, count = self._graph_cache, request.key, request.tokens.shape[1]
        if self._has_traced:
            if self._refusal is not None:
                return self._refusal
            if not cache.is_traced(key):
                if key == self._examined_key:
                    return MODEL_CHANGED
                return "its state's shapes keep changing"
        elif reason := cache.obstacle(self._model, key):
            return reason
        elif max(steps, cache.times_seen[key]) < _FEWEST_STEPS:
            cache.times_seen[key] += steps
            self._may_enter = self._most_tokens > 1  # another number of tokens may have a graph
            return _TOO_FEW
        if count > 1 and cache.is_verified(key):
            cache.times_seen[key, count] += 1
            if cache.times_seen[key, count] < _STEPS_BEFORE_CAPTURE:
                self._may_enter = True
                return "its number of tokens is new"
        return None
