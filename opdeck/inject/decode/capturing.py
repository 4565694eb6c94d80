"""Examines and captures one decoding step, and keeps the graph only if its logits are right."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from opdeck.accelerator.selection import accelerator_for
from opdeck.graphs.cache import GraphCache
from opdeck.graphs.capture import CaptureError, capture_errors, require_close, require_same
from opdeck.graphs.capture_state import device_capture_lock
from opdeck.graphs.garbage import collecting_no_garbage
from opdeck.graphs.guards.check import Recording
from opdeck.graphs.guards.trace import Trace

from .step_graphs import StepGraphs, Together

# Reasons for a fallback, as `execution_path` gives them.
MODE_IS_ACTIVE = "autocast, a mode or a global hook is active"
MODEL_CHANGED = "it changed while decoding"
OTHER_RANK_HAS_NO_GRAPH = "another rank's model gets no graph"


class CapturableStep(Protocol):
    key: Hashable
    tokens: Tensor

    def peek(self, model: nn.Module) -> Tensor:
        """The logits of the model's own step, without changing the KV cache or other state."""


def examine_step(
    model: nn.Module,
    key: Hashable,
    take_step: Callable[[Recording], Tensor],
    trace: Trace,
    cache: GraphCache[Any],
    current_cache: Callable[[], GraphCache[Any]],
) -> tuple[Tensor, str | None]:
    """Takes one eager step, and returns its logits and any reason that it shows against a graph.

    A capture needs two such steps before it. The first is recorded in `trace`, which tells the
    guard what to watch. The second must leave all of that unchanged. `take_step(recording)` runs
    the code that a graph would replace within `with recording():`.

    `cache` is the model's graph cache before the step. A first step may change the model, so its
    trace goes to whichever `current_cache` returns afterwards.
    """
    if cache.is_traced(key):
        with cache.verifying(model, key):
            logits = take_step(nullcontext)
        return logits, None if cache.is_verified(key) else cache.reason(key)
    logits = take_step(trace.recording)
    current_cache().add_trace(model, key, trace)
    return logits, None if trace.unsupported is None else f"it runs {trace.unsupported}"


def capture_step(
    model: nn.Module,
    request: CapturableStep,
    count: int,
    load_decoder: Callable[[], StepGraphs],
    cache: GraphCache[Any],
    is_sharded: bool,
    together: Together = nullcontext,
) -> Tensor:
    """Captures a step of `count` tokens, and returns its logits from the new graph.

    Those must equal the logits of the same step run eagerly, bit for bit. On the CPU they must also
    equal those on the model's own cache, and elsewhere be close to them.

    `load_decoder` returns the decoder to capture into, with the request loaded. `together` goes
    around each forward pass, which no rank may begin if another has failed before.
    """
    # A capture keeps so many objects alive that they would trigger full garbage collections.
    with collecting_no_garbage(), cache.undoing_changes(), capture_errors():
        restore_generator = _generator_checkpoint(request.tokens.device)
        # One rank cannot stop alone, since the others would wait for it.
        with together(), nullcontext() if is_sharded else cache.on_traced_lines():
            own_logits = request.peek(model)
        decoder = load_decoder()
        tracer = decoder.new_tracer(count)
        try:
            # On a preallocated cache it may run code that the eager steps have not reached.
            with together(), (trace := Trace(allows_user_code=True)).recording():
                eager_logits = decoder.step_eagerly(model, count, tracer)
        finally:
            if tracer.has_drawn:
                restore_generator()
        cache.add_trace(model, request.key, trace)
        cache.note_read(model, tracer.inputs)
        logits = decoder.capture(model, count, tracer, together)
    # These checks come last, since every rank must take all of the passes above.
    if trace.unsupported is not None:
        raise CaptureError(f"it runs {trace.unsupported}")
    if difference := cache.difference(model):
        raise CaptureError(f"its capture changed {difference}")
    require_same(logits, eager_logits, "the same step's, run eagerly")
    # Off the CPU, attention over a padded cache sums in another order than the model's own.
    compare = require_same if logits.is_cpu else require_close
    compare(logits, own_logits, "the model's")
    return logits


def _generator_checkpoint(device: torch.device) -> Callable[[], None]:
    """Returns a function that restores the random generator's present state."""
    accelerator = accelerator_for(device.type)
    assert accelerator is not None
    with device_capture_lock:
        return partial(accelerator.set_rng_state, accelerator.get_rng_state())
