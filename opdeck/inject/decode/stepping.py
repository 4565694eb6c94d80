"""Gives each next token's logits: from a graph where one is safe, or else from the model."""

import math
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from opdeck.accelerator.selection import accelerator_for
from opdeck.graphs.cache import GraphCache, Graphs
from opdeck.graphs.capture import CaptureError, capture_errors, require_close, require_same
from opdeck.graphs.capture_state import device_capture_lock
from opdeck.graphs.guards.trace import Trace
from opdeck.graphs.guards.verdict import Recording
from opdeck.graphs.modes import may_replay
from opdeck.parallel.ranks.group import TensorParallelGroup

from .decoder import Decoder, Request, RoomCost

_ANY_LENGTH = 1 << 30
# A capture costs as much as this many steps of the model's own, or more.
_FEWEST_STEPS = 8
_TOO_FEW = "too few tokens are left to repay a capture"
# A step of several tokens gets a graph when their number has come up so often.
_FEWEST_SIGHTINGS = 3
# What a rank is about to do.
_NO_GRAPH, _LATER, _TRACE, _CAPTURE, _REPLAY = range(5)


class OwnSteps(Protocol):
    """How the model's library takes a batch from token to token, once its prompt is in a cache."""

    model: nn.Module
    # Whether a step's arguments follow from the last one's, by rules that a graph knows.
    is_predictable: bool
    runs_outside_code: bool  # to make them, which may also change the model

    @property
    def positions(self) -> float:
        """The most tokens that the model can hold."""

    def obstacle(self) -> str | None:
        """Why a step may do more than call torch, as far as its modules show."""

    def prepare(self, ids: Tensor, count: int) -> None:
        """Makes the arguments of the step for the last `count` of these tokens, once."""

    def take(self, recording: Recording = nullcontext) -> Tensor:
        """The logits of the prepared step, as [batch, count, vocabulary].

        What a graph would leave out runs within `recording()`.
        """

    def request(self, most_tokens: int) -> Request | str:
        """The prepared step as a graph would take it, or why none can."""

    def next_request(
        self, ids: Tensor, count: int, length: int, recall: Callable[[], None]
    ) -> Request | None:
        """Prepares a step while a graph has the cache's `length` tokens. None if it cannot go on.

        `recall` runs if they are needed.
        """

    def follow(self, logits: Tensor, length: int, recall: Callable[[], None]) -> None:
        """Notes a step that a graph has taken, and after which it has `length` tokens."""

    def reorder(self, rows: Tensor) -> None:
        """Row `i` of the cache becomes row `rows[i]`."""

    def cut_back(self, count: int) -> None:
        """Drops the last tokens from the cache."""

    def stop_waiting(self) -> bool:
        """Spares later steps the waits that their own code has. False if one must stay."""

    def checkpoint(self) -> Callable[[], None]:
        """The result takes the next step's token out of the cache again."""


class _Entry(NamedTuple):
    """A way onto a graph: in an idle decoder, or else in a new one of that `capacity`."""

    request: Request
    decoder: Decoder | None
    capacity: int
    plan: int


class Stepper:
    """Serves one batch, from its first generated token to its last.

    Before a first capture, one step of the model's own is traced, which shows what the graph's
    guard must watch. The next must leave all that as it is. With `watch`, a caller's code runs
    between the steps, so the guard is asked at each. The ranks of `group` all take the same steps.

    With `runs_ahead`, a step may be launched before the host knows that it is needed. That takes
    the same proof as a graph does, since nothing must notice a step that is taken back.

    A step takes up to `most_tokens` tokens. If that is more than one, as many can be cut back.
    """

    def __init__(
        self,
        steps: OwnSteps,
        graphs: Graphs[Decoder],
        *,
        max_length: int | None,
        watch: bool,
        group: TensorParallelGroup | None,
        runs_ahead: bool = False,
        most_tokens: int = 1,
    ) -> None:
        self._steps, self._model, self._graphs = steps, steps.model, graphs
        self._max_length = math.inf if max_length is None else max_length
        self._watch, self._group = watch, group
        self._decoder: Decoder | None = None
        self._end_loan: Callable[[], None] | None = None
        self._lock = threading.RLock()  # another thread may recall the caller's cache
        self._may_enter, self._has_traced, self._has_entered = True, False, False
        self._may_wait = False  # for one step that no graph takes, as when a model starts anew
        self._refusal: str | None = None  # what a traced or vetted step showed
        self._has_missed = False  # the conditions of the graphs fail at this step
        self._misses = 0  # such steps in a row
        self._most_tokens = most_tokens
        self._runs_ahead, self._is_ahead = runs_ahead and not steps.runs_outside_code, False
        self._ahead_until = 0.0  # the length of the ids up to which a step can be taken back

    def __call__(self, ids: Tensor) -> Tensor:
        """The logits after the last of these tokens, which alone is not in the cache yet."""
        return self.several(ids, 1)[:, 0]

    def several(self, ids: Tensor, count: int) -> Tensor:
        """The logits after each of the last `count` tokens. The next step may overwrite them."""
        with self._lock:
            if self._watch:
                self.ask_guard()
            if self._decoder is not None and (logits := self._replay(ids, count)) is not None:
                return logits
        if not self._may_enter or self._is_ahead or count > self._most_tokens:
            self._steps.prepare(ids, count)
            if self._is_ahead:
                self._take_back = self._steps.checkpoint()
            return self._steps.take()

        self._may_enter, self._ahead_until = False, 0
        trace = self._prepare_traced(ids, count)
        entry = self._find(ids.shape[1])
        if self._group is not None:
            entry, self._may_enter = _as_on_every_rank(entry, self._may_enter, self._group)
        if not isinstance(entry, str):
            if entry.plan == _TRACE:
                logits = self._examined_step(self._graph_cache, entry.request, trace)
                self._may_enter = self._has_traced = True
                reason = self._refusal or "it ended before a capture"
                self._graphs.path = f"the model's own steps, since {reason}"
                return logits
            try:
                logits = self._enter(entry)
            except CaptureError as error:
                self.leave(keep_cache=True, is_sound=False)
                self._graph_cache.fail(entry.request.key, str(error))
                self._graphs.path = f"the model's own steps, since {error}"
                return self._steps.take()
            if logits is None:
                return self.several(ids, count)
            self._allow_running_ahead(entry.request, ids.shape[1])
            return logits
        if not (self._may_enter and self._has_entered):  # or else it is this step's reason alone
            self._graphs.path = f"the model's own steps, since {entry}"
        if self._may_enter:
            return self._steps.take()
        return self._vetted_step(ids.shape[1], trace) if self._runs_ahead else self._steps.take()

    def reorder(self, rows: Tensor, start: int = 0) -> None:
        """Row `i` of the cache becomes row `rows[i]`. Their first `start` tokens are equal."""
        with self._lock:
            if self._decoder is None:
                self._steps.reorder(rows)
            else:
                self._decoder.reorder(rows, start)

    def cut_back(self, count: int) -> None:
        """Drops the last `count` tokens from the cache. The next step needs new arguments."""
        with self._lock:
            if self._decoder is not None and count > self._most_tokens:
                self._leave_for_now()
            if self._decoder is None:
                self._steps.cut_back(count)
            else:
                self._decoder.cut_back(count)

    @property
    def length(self) -> int | None:
        """How many tokens its graph's cache holds, or None if it is on no graph."""
        return None if self._decoder is None else self._decoder.length

    def ask_guard(self) -> None:
        """Leaves the graph if the model has changed."""
        with self._lock:
            if self._decoder and not (may_replay() and self._graph_cache.holds(self._model)):
                self._step_aside("it changed while decoding")

    def can_run_ahead(self, length: int) -> bool:
        """Whether the step for ids of that length could be taken back."""
        if self._decoder is not None and self._decoder.length == self._decoder.capacity:
            return False
        return self._runs_ahead and length < self._ahead_until

    def run_ahead(self, ids: Tensor) -> tuple[Tensor, Callable[[], None]]:
        """The next logits, and what takes their step back if decoding has ended before it."""
        self._is_ahead = True
        try:
            return self(ids), self._take_back
        finally:
            self._is_ahead = False

    def leave(self, *, keep_cache: bool, is_sound: bool = True) -> None:
        """Gives up the graph, if it is on one. A sound one waits for the next call."""
        with self._lock:
            decoder, self._decoder = self._decoder, None
            if self._end_loan is not None:
                self._end_loan()
                self._end_loan = None
            if decoder is not None and keep_cache:
                decoder.give_back(self._request)
            if decoder is not None and is_sound:
                self._graph_cache.put(decoder)

    def _leave_for_now(self) -> None:
        self.leave(keep_cache=True)
        self._may_enter, self._has_traced, self._ahead_until = True, False, 0

    def _vetted_step(self, length: int, trace: Trace) -> Tensor:
        """The model's own. It finds out whether those after it could be taken back unnoticed."""
        is_worth_it = self._max_length - length >= _FEWEST_STEPS and self._refusal is None
        if not (is_worth_it and may_replay()) or self._steps.obstacle():
            return self._steps.take()
        if isinstance(request := self._steps.request(1), str):
            return self._steps.take()
        cache = self._graphs.cache(self._model)
        if cache.is_vetted(request.key):
            logits = self._steps.take()
        else:
            logits = self._examined_step(cache, request, trace)
            self._may_enter = self._refusal is None and not cache.is_vetted(request.key)
        if cache.is_vetted(request.key) and self._steps.stop_waiting():
            self._allow_running_ahead(request, length)
        return logits

    def _allow_running_ahead(self, request: Request, length: int) -> None:
        """Not past the model's last position, where a step that nobody needed would fail."""
        self._ahead_until = length + self._steps.positions - request.length

    def _prepare_traced(self, ids: Tensor, count: int) -> Trace:
        """The trace, so far, of what a graph would leave out."""
        with (trace := Trace(takes_outside_code=True)).recording():
            self._steps.prepare(ids, count)
        if trace.foreign is None or self._steps.is_predictable:
            return trace
        self._runs_ahead = False  # that code runs beside the graph, and would see a step too many
        return Trace(takes_outside_code=True)

    def _examined_step(self, cache: GraphCache[Decoder], request: Request, trace: Trace) -> Tensor:
        """The model's own, which is traced, or else vetted. An extra run could be counted."""
        model, key = self._model, request.key
        self._examined_key = key
        if cache.is_traced(key):
            with cache.vetting(model, key):
                logits = self._steps.take()
            self._refusal = None if cache.is_vetted(key) else cache.reason(key)
            return logits
        logits = self._steps.take(trace.recording)
        self._graphs.cache(model).add_trace(model, key, trace)
        self._refusal = trace.foreign and f"it runs {trace.foreign}"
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
            if steps.runs_outside_code:
                self.ask_guard()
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
        """It leaves a decoder that has no graph for the step.

        If the model's Python goes a new way, its own steps are examined again. So a way that lasts
        for only a step or two, as at the end of a chunk, costs no capture.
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
        self._step_aside("its cache was used while decoding")

    def _step_aside(self, reason: str) -> None:
        self.leave(keep_cache=True)
        self._ahead_until = 0
        self._graphs.path = f"the model's own steps, since {reason}"

    def _enter(self, entry: _Entry) -> Tensor | None:
        """The logits, or None if the decoder's graphs prove to be for other positions."""
        request = self._request = entry.request
        if entry.decoder is not None and entry.plan == _REPLAY:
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

    def _capture(self, entry: _Entry) -> Tensor:
        model, request = self._model, entry.request
        count = request.tokens.shape[1]
        with self._graph_cache.undoing_changes(), capture_errors():
            put_generator_back = _generator_checkpoint(request.tokens.device)
            # One rank cannot stop alone, since the others would wait for it.
            with self._graph_cache.on_traced_lines() if self._group is None else nullcontext():
                own_logits = request.peek(model)
            decoder = entry.decoder or request.new_decoder(entry.capacity)
            decoder.feed(request)
            self._decoder = decoder
            decoder.load(request)
            watch = decoder.new_watch(count)
            try:
                # On a cache of fixed size it also runs what the model's own steps reach only later.
                with (trace := Trace(takes_outside_code=True)).recording():
                    eager_logits = decoder.step_eagerly(model, count, watch)
            finally:
                if watch.has_drawn:
                    put_generator_back()
            self._graph_cache.add_trace(model, request.key, trace)
            self._graph_cache.note_read(model, watch.inputs)
            logits = decoder.capture(model, count, watch)
        # Only now, since every rank must take all of the steps above.
        if trace.foreign is not None:
            raise CaptureError(f"it runs {trace.foreign}")
        if difference := self._graph_cache.difference(model):
            raise CaptureError(f"its capture changed {difference}")
        require_same(logits, eager_logits, "the same step's, run eagerly")
        # Off the CPU, attention over a padded cache sums in another order than the model's own.
        (require_same if logits.is_cpu else require_close)(logits, own_logits, "the model's")
        decoder.length += count
        return logits

    def _find(self, length: int) -> _Entry | str:
        """The way onto a graph, or why there is none. It sets `_may_enter` if that may pass."""
        may_wait, self._may_wait = self._may_wait, False
        has_missed, self._has_missed = self._has_missed, False
        if not may_replay():
            return "autocast, a mode or a global hook is at work"
        if isinstance(request := self._steps.request(self._most_tokens), str):
            self._may_enter = may_wait
            return request
        cache = self._graph_cache = self._graphs.cache(self._model)
        key, count = request.key, request.tokens.shape[1]
        steps = int(min(max(self._max_length - length, 1), _ANY_LENGTH))
        least, usual, most = _capacities(request, self._most_tokens, steps)
        decoder = cache.take(key, lambda idle: least <= idle.capacity <= most)
        if decoder is not None and decoder.has_graph(count) and not has_missed:
            decoder.feed(request)
            return _Entry(request, decoder, usual, _REPLAY)
        if decoder is not None and decoder.captures_in_vain(count):
            reason: str | None = "its Python takes a new value from the position at each step"
        else:
            reason = self._reason_against_capture(request, steps)
            self._may_enter |= has_missed and reason == _TOO_FEW  # the next may have its graph
        if reason is None and cache.is_vetted(key):
            return _Entry(request, decoder, usual, _CAPTURE)
        if decoder is not None:
            cache.put(decoder)
        return reason or _Entry(request, None, usual, _TRACE)

    def _reason_against_capture(self, request: Request, steps: int) -> str | None:
        cache, key, count = self._graph_cache, request.key, request.tokens.shape[1]
        if self._has_traced:
            if self._refusal is not None:
                return self._refusal
            if not cache.is_traced(key):
                is_same = key == self._examined_key
                return (
                    "it changed while decoding" if is_same else "its state's shapes keep changing"
                )
        elif reason := cache.obstacle(self._model, key):
            return reason
        elif max(steps, cache.sightings[key]) < _FEWEST_STEPS:
            cache.sightings[key] += steps
            self._may_enter = self._most_tokens > 1  # another number of tokens may have a graph
            return _TOO_FEW
        if count > 1 and cache.is_vetted(key):
            cache.sightings[key, count] += 1
            if cache.sightings[key, count] < _FEWEST_SIGHTINGS:
                self._may_enter = True
                return "its number of tokens is new"
        return None


def _as_on_every_rank(
    entry: _Entry | str, may_enter_later: bool, group: TensorParallelGroup
) -> tuple[_Entry | str, bool]:
    """A capture runs the collectives too, so the ranks make theirs together or not at all."""
    if isinstance(entry, str):
        own = [_LATER if may_enter_later else _NO_GRAPH, 0]
    else:
        own = [entry.plan, 0 if entry.decoder is None else entry.decoder.capacity]
    everyones = group.exchange(own)
    if all(each == own for each in everyones):
        return entry, may_enter_later
    plan = min(plan for plan, _ in everyones)
    if isinstance(entry, str):
        return entry, plan == _LATER
    if plan <= _LATER:
        return "another rank's model gets no graph", plan == _LATER
    return entry._replace(decoder=None, plan=min(plan, _CAPTURE)), False


def _generator_checkpoint(device: torch.device) -> Callable[[], None]:
    """The result takes back the random numbers that were drawn since."""
    accelerator = accelerator_for(device.type)
    assert accelerator is not None
    with device_capture_lock:
        return partial(accelerator.set_rng_state, accelerator.get_rng_state())


def _capacities(request: Request, most_tokens: int, steps: int) -> tuple[int, int, int]:
    """The least room worth entering, what a new cache gets, and the most worth entering.

    A new one gets more for more, as a list does. A capture needs a place to spare, to show that the
    model ignores the empty ones.
    """
    length = request.length + most_tokens
    if request.room is RoomCost.NONE:
        return 0, _ANY_LENGTH, _ANY_LENGTH
    if request.room is RoomCost.TIME:
        granule, extra, excess = 32, max(64, length // 4), 1.5
    else:
        granule, excess = max(32, 256 // len(request.tokens)), 8
        extra = max(2 * granule, min(length, 1024), length // 4)
    usual = length + min(steps, extra)
    usual += -usual % granule
    return length + min(steps, granule), usual, int(excess * usual)
