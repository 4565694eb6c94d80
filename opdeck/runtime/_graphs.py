"""The graphs of one model, which last from call to call."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from ._capture import device_obstacle
from ._guard import Fingerprint, obstacle

_MOST_IDLE = 32
# Idle graphs may hold so many bytes, or a quarter of the weights' if that is more.
_LEAST_BUDGET = 512 << 20


class Shelf:
    """Idle graphs of a model in one state. Each has a `key`, `nbytes` and one user at a time."""

    def __init__(self, model: nn.Module) -> None:
        self.fingerprint = Fingerprint(model)
        self.obstacle = obstacle(model) or device_obstacle(next(model.parameters()).device)
        self.sightings: Counter[Hashable] = Counter()
        self.captured = 0
        sizes = () if self.obstacle else (parameter.nbytes for parameter in model.parameters())
        self._budget = max(_LEAST_BUDGET, sum(sizes) // 4)
        self._idle: list[Any] = []
        self._lock = threading.Lock()

    def take(self, key: Hashable, fits: Callable[[Any], bool] = bool) -> Any:
        with self._lock:
            for at in reversed(range(len(self._idle))):
                if self._idle[at].key == key and fits(self._idle[at]):
                    return self._idle.pop(at)
        return None

    def put(self, graph: Any) -> None:
        with self._lock:
            self._idle.append(graph)
            while len(self._idle) > _MOST_IDLE or sum(g.nbytes for g in self._idle) > self._budget:
                del self._idle[0 if graph.nbytes <= self._budget else -1]


class Graphs:
    """`path` says how the latest call ran, and why."""

    def __init__(self) -> None:
        self.path = "not called yet"
        self._shelf: Shelf | None = None

    def shelf(self, model: nn.Module) -> Shelf:
        shelf = self._shelf
        if shelf is None or not shelf.fingerprint.holds(model):
            shelf = self._shelf = Shelf(model)
        return shelf

    def clear(self) -> None:
        self._shelf = None
