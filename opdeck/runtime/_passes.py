"""Runs a whole forward pass as a graph, once its shapes have come up a few times."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from opdeck._tensors import tensors_in
from opdeck.accelerator import describe

from ._capture import capture, lasting_tensors
from ._graphs import Graphs
from ._guard import may_replay

# Past so many shapes none is captured, since graphs that push each other out never repay it.
_SIGHTINGS, _MOST_SHAPES, _MOST_SIGHTED = 3, 32, 4096


class _Pass:
    def __init__(self, forward: Callable[..., Any], inputs: dict[str, Any], key: Hashable) -> None:
        with lasting_tensors():
            self._inputs = {n: v.clone() for n, v in inputs.items() if isinstance(v, Tensor)}
        self._replay, self._outputs = capture(
            lambda: forward(**inputs | self._inputs), torch.device("cpu")
        )
        # Its buffers are a few times as wide as its results.
        self.key, self.nbytes = key, 16 * sum(t.nbytes for t in tensors_in(self._outputs))

    def __call__(self, inputs: dict[str, Any]) -> Any:
        for name, tensor in self._inputs.items():
            tensor.copy_(inputs[name])
        self._replay()
        if isinstance(outputs := self._outputs, tuple):
            return tuple(v if v is None else v.clone() for v in outputs)
        return type(outputs)(**{name: value.clone() for name, value in outputs.items()})


def run_pass(
    graphs: Graphs, model: Any, forward: Callable[..., Any], inputs: dict[str, Any]
) -> Any:
    """`forward(**inputs)`, whose results are tensors. The inputs are CPU tensors and constants."""
    if not may_replay():
        graphs.path = "the model's own pass, since a mode is at work"
        return forward(**inputs)
    shelf = graphs.shelf(model)
    key = tuple((n, (v.shape, v.dtype) if isinstance(v, Tensor) else v) for n, v in inputs.items())
    if graph := shelf.take(key):
        try:
            graphs.path = "one graph"
            return graph(inputs)
        finally:
            shelf.put(graph)
    outputs = forward(**inputs)
    reason = shelf.obstacle or "its shape is new"
    graphs.path = f"the model's own pass, since {reason}"
    if shelf.obstacle or shelf.captured >= _MOST_SHAPES:
        return outputs
    if len(shelf.sightings) > _MOST_SIGHTED:
        shelf.sightings.clear()
    shelf.sightings[key] += 1
    if shelf.sightings[key] >= _SIGHTINGS:
        shelf.captured += 1
        try:
            graph = _Pass(forward, inputs, key)
            torch.testing.assert_close(graph(inputs), outputs, rtol=0, atol=0, equal_nan=True)
        except Exception as error:
            shelf.obstacle = f"its capture failed: {describe(error)}"
        else:
            shelf.put(graph)
    return outputs
