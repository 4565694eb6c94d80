"""Runs an encoder's whole forward pass as one CPU graph, once its shapes have recurred."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from opdeck._utils.tensors import tensors_in

from .cache import GraphCache, Graphs
from .capture import CaptureError, capture, capture_errors, persistent_tensors, require_same
from .guards.trace import Trace, is_recording
from .modes import may_replay

_CALLS_BEFORE_CAPTURE = 3
# No further shape is captured, since graphs that evict each other never repay their captures.
_MOST_SHAPES = 32
_MOST_COUNTED = 4096  # shapes whose calls are counted


Inputs = dict[str, Tensor | bool | None]
Outputs = tuple[Tensor | None, ...] | Mapping[str, Tensor]  # such as transformers' ModelOutput


class PassGraph:
    """The graph for one set of shapes. A call gives copies of its results."""

    def __init__(self, forward: Callable[..., Outputs], inputs: Inputs, key: Hashable) -> None:
        with persistent_tensors():
            self._inputs = {n: v.clone() for n, v in inputs.items() if isinstance(v, Tensor)}
        self._replay, self._outputs = capture(
            lambda: forward(**inputs | self._inputs), torch.device("cpu")
        )
        # An estimate: its buffers are a few times as large as its results.
        self.key, self.nbytes = key, 16 * sum(t.nbytes for t in tensors_in(self._outputs))

    def __call__(self, inputs: Inputs) -> Outputs:
        for name, tensor in self._inputs.items():
            tensor.copy_(cast(Tensor, inputs[name]))
        self._replay()
        if isinstance(outputs := self._outputs, tuple):
            return tuple(v if v is None else v.clone() for v in outputs)
        return type(outputs)(**{name: value.clone() for name, value in outputs.items()})


def run_pass(
    graphs: Graphs[PassGraph], model: nn.Module, own_pass: Callable[[], Outputs], inputs: Inputs
) -> Outputs:
    """Returns the results of `own_pass`, from a graph where there is one.

    `inputs` are CPU tensors and constants. Given those, the `forward` of the model's class must
    return the same results without reading any tensor's value on the host.
    """
    if not may_replay() or is_recording():
        graphs.path = "the model's own pass, since a mode is active"
        return own_pass()
    cache = graphs.cache(model)
    key = tuple((n, (v.shape, v.dtype) if isinstance(v, Tensor) else v) for n, v in inputs.items())
    if graph := cache.take(key):
        try:
            graphs.path = "one graph"
            return graph(inputs)
        finally:
            cache.put(graph)
    if reason := _reason_against_capture(cache, model, key):
        graphs.path = f"the model's own pass, since {reason}"
        return own_pass()

    with (trace := Trace()).recording():
        outputs = own_pass()
    cache = graphs.cache(model)
    cache.add_trace(model, key, trace)
    reason = "its shape is new" if trace.unsupported is None else f"it runs {trace.unsupported}"
    if trace.unsupported is None:
        try:
            with capture_errors():
                graph = PassGraph(partial(type(model).forward, model), inputs, key)
                require_same(graph(inputs), outputs, "the model's")
        except CaptureError as error:
            cache.fail(key, reason := str(error))
        else:
            cache.captured += 1
            cache.put(graph)
    graphs.path = f"the model's own pass, since {reason}"
    return outputs


def _reason_against_capture(
    cache: GraphCache[PassGraph], model: nn.Module, key: Hashable
) -> str | None:
    if len(cache.times_seen) > _MOST_COUNTED:
        cache.times_seen.clear()
    cache.times_seen[key] += 1
    if cache.captured >= _MOST_SHAPES:
        return "it has reached the limit on captured shapes"
    if cache.times_seen[key] < _CALLS_BEFORE_CAPTURE:
        return "its shape is new"
    return cache.obstacle(model, key)
