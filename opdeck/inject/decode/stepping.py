"""Gives each next token's logits: from a graph where one is safe, or else from the model."""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from opdeck.graphs.cache import Graphs
from opdeck.graphs.capture import CaptureError, capture_errors, require_same
from opdeck.graphs.guards.trace import Trace
from opdeck.graphs.modes import may_replay
from opdeck.parallel.ranks.group import TensorParallelGroup

from .decoder import Decoder, Request

# A capture costs as much as this many steps of the model's own, or more.
_FEWEST_STEPS = 8
# What a rank is about to do. A positive number is the capacity of the graph that it would replay.
_NO_GRAPH, _TRACE, _CAPTURE = -2, -1, 0


class OwnSteps(Protocol):
    """How the model's library takes a batch from token to token, once its prompt is in a cache."""

    model: nn.Module

    @property
    def positions(self) -> float:
        """The most tokens that the model can hold."""

    def obstacle(self) -> str | None:
        """Why a step may do more than call torch, as far as its modules show."""

    def prepare(self, ids: Tensor) -> None:
        """Makes the arguments of the step for the last of these tokens."""

    def take(self) -> Tensor:
        """The logits of the prepared step."""

    def request(self, length: int, max_length: float) -> Request | str:
        """The prepared step as a graph would take it, or why none can."""

    def skip(self, steps: int) -> None:
        """Catches up with the steps that a graph has taken."""

    def stop_waiting(self) -> bool:
        """Spares later steps the waits that their own code has. False if one must stay."""

    def checkpoint(self) -> Callable[[], None]:
        """The result takes the next step's token out of the cache again."""


class _Entry(NamedTuple):
    """A way onto a graph: an idle one, or else a new one with room for `capacity` tokens."""

    request: Request
    decoder: Decoder | None
    capacity: int
    needs_trace: bool


class Stepper:
    """Serves one batch, from its first generated token to its last.

    Before a first capture, one step of the model's own is traced. That shows whether a graph may
    stand for the step, and what the graph's guard must watch. With `watch`, a caller's code runs
    between the steps, so the guard is asked at each. The ranks of `group` all take the same steps.

    With `runs_ahead`, a step may be launched before the host knows that it is needed. That takes
    the same proof as a graph does, since nothing must notice a step that is taken back.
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
    ) -> None:
        self._steps, self._model, self._graphs = steps, steps.model, graphs
        self._max_length = math.inf if max_length is None else max_length
        self._watch, self._group = watch, group
        self._decoder: Decoder | None = None
        self._end_loan: Callable[[], None] | None = None
        self._lock = threading.RLock()  # another thread may recall the caller's cache
        self._may_enter, self._has_traced = True, False
        self._foreign: str | None = None  # what the traced step ran
        self._steps_behind = 0
        self._runs_ahead = runs_ahead
        self._ahead_until = 0.0  # the length of the ids up to which a step can be taken back

    def __call__(self, ids: Tensor) -> Tensor:
        with self._lock:
            if self._decoder is not None and (logits := self._replay(ids)) is not None:
                return logits
        self._steps.skip(self._steps_behind)
        self._steps_behind = 0
        if not self._may_enter:
            self._steps.prepare(ids)
            return self._steps.take()

        self._may_enter, self._ahead_until = False, 0
        with (trace := Trace()).recording():
            self._steps.prepare(ids)
        entry = self._find(ids.shape[1])
        if self._group is not None:
            entry = _as_on_every_rank(entry, self._group)
        if not isinstance(entry, str):
            if entry.needs_trace:
                return self._traced_step(entry.request, trace)
            try:
                logits = self._enter(entry)
            except CaptureError as error:
                self.leave(keep_cache=True, is_sound=False)
                self._graph_cache.fail(entry.request.key, str(error))
                self._graphs.path = f"the model's own steps, since {error}"
                return self._steps.take()
            self._allow_running_ahead(entry.request, ids.shape[1])
            return logits
        self._graphs.path = f"the model's own steps, since {entry}"
        return self._vetted_step(ids.shape[1], trace) if self._runs_ahead else self._steps.take()

    def can_run_ahead(self, length: int) -> bool:
        """Whether the step for ids of that length could be taken back."""
        if self._decoder is not None and self._decoder.length == self._decoder.capacity:
            return False
        return self._runs_ahead and length < self._ahead_until

    def run_ahead(self, ids: Tensor) -> tuple[Tensor, Callable[[], None]]:
        """The next logits, and what takes their step back if decoding has ended before it."""
        take_back = self._steps.checkpoint() if self._decoder is None else self._take_replay_back
        return self(ids), take_back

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

    def _take_replay_back(self) -> None:
        with self._lock:
            if self._decoder is not None:
                self._decoder.length -= 1

    def _vetted_step(self, length: int, trace: Trace) -> Tensor:
        """The model's own. It finds out whether those after it could be taken back unnoticed."""
        is_worth_it = self._max_length - length >= _FEWEST_STEPS and self._foreign is None
        if not (is_worth_it and may_replay()) or self._steps.obstacle():
            return self._steps.take()
        if isinstance(request := self._steps.request(length, self._max_length), str):
            return self._steps.take()
        cache = self._graphs.cache(self._model)
        if cache.is_traced(request.key):
            logits = self._steps.take()
        else:
            with trace.recording():
                logits = self._steps.take()
            cache.add_trace(self._model, request.key, trace)
        if cache.is_traced(request.key) and self._steps.stop_waiting():
            self._allow_running_ahead(request, length)
        return logits

    def _allow_running_ahead(self, request: Request, length: int) -> None:
        """Not past the model's last position, where a step that nobody needed would fail."""
        self._ahead_until = length + self._steps.positions - request.length

    def _traced_step(self, request: Request, trace: Trace) -> Tensor:
        with trace.recording():
            logits = self._steps.take()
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
        self._ahead_until = 0
        self._graphs.path = f"the model's own steps, since {reason}"

    def _enter(self, entry: _Entry) -> Tensor:
        request = self._request = entry.request
        if entry.decoder is None:
            logits = self._capture(request, entry.capacity)
        else:
            self._decoder = entry.decoder
            entry.decoder.load(request)
            logits = entry.decoder.step(request.tokens)
        self._steps_behind = 1
        self._graphs.path = "a graph for each step"
        recall = partial(self._step_aside, "its cache was used while decoding")
        self._end_loan = request.lend_cache(recall)
        return logits

    def _capture(self, request: Request, capacity: int) -> Tensor:
        model = self._model
        # Elsewhere, attention over a padded cache sums in another order than the model's own.
        own_logits = request.peek(model) if request.tokens.is_cpu else None
        with capture_errors():
            decoder = self._decoder = request.new_decoder(capacity)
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

    def _find(self, length: int) -> _Entry | str:
        """The way onto a graph, or why there is none."""
        if not may_replay():
            return "autocast, a mode or a global hook is at work"
        if isinstance(request := self._steps.request(length, self._max_length), str):
            return request
        cache = self._graph_cache = self._graphs.cache(self._model)
        key = request.key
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


def _as_on_every_rank(entry: _Entry | str, group: TensorParallelGroup) -> _Entry | str:
    """A capture runs the collectives too, so the ranks make theirs together or not at all."""
    if isinstance(entry, str):
        own = _NO_GRAPH
    elif entry.decoder is not None:
        own = entry.decoder.capacity
    else:
        own = _TRACE if entry.needs_trace else _CAPTURE
    plans = {plan for (plan,) in group.exchange([own])}
    if isinstance(entry, str) or len(plans) == 1:
        return entry
    if _NO_GRAPH in plans:
        return "another rank's model gets no graph"
    return entry._replace(decoder=None, needs_trace=_TRACE in plans)


def _capacities(length: int, steps: int, batch: int) -> tuple[int, int]:
    """The least room worth entering, and what a new cache gets: more for more, as a list does."""
    granule = max(32, 256 // batch)
    usual = length + min(steps, max(2 * granule, min(length, 1024), length // 4))
    return length + min(steps, granule), usual + -usual % granule
