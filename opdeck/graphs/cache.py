"""The graphs of one model, which last from call to call."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
from torch import nn

from .capture import device_obstacle
from .guards.guard import Guard
from .guards.trace import Trace

_MOST_IDLE = 32
# Idle graphs may hold so many bytes, or a quarter of the weights' if that is more.
_LEAST_BUDGET = 512 << 20
_LONGEST_WAIT = 1024


class Graph(Protocol):
    key: Hashable

    @property
    def nbytes(self) -> int: ...


_Graph = TypeVar("_Graph", bound=Graph)
# Says why no graph may stand for a model as it is now, or gives None.
Obstacle = Callable[[nn.Module], str | None]


@dataclass
class _Failure:
    reason: str
    attempts: int
    calls_to_wait: int


class GraphCache(Generic[_Graph]):
    """Idle graphs of a model in one state. Each has one user at a time."""

    def __init__(self, obstacle: Obstacle) -> None:
        self._obstacle = obstacle
        self.sightings: Counter[Hashable] = Counter()
        self.captured = 0
        self._traced: set[Hashable] = set()
        self._failures: dict[Hashable, _Failure] = {}
        self._guard: Guard | None = None
        self._settings = _torch_settings()
        self._budget = _LEAST_BUDGET
        self._idle: list[_Graph] = []
        self._lock = threading.Lock()

    def holds(self, model: nn.Module) -> bool:
        guard = self._guard
        return self._settings == _torch_settings() and (guard is None or guard.holds(model))

    def add_trace(self, model: nn.Module, key: Hashable, trace: Trace) -> None:
        """Guards what a pass ran too. One that ran foreign code counts as a failure."""
        with self._lock:
            whole = Trace()
            whole.include(trace)
            if self._guard is not None:
                whole.include(self._guard.trace)
            if self._guard is None or whole.size > self._guard.trace.size:
                self._guard = Guard(whole, model, tensors=True)
        self._budget = max(_LEAST_BUDGET, sum(p.nbytes for p in model.parameters()) // 4)
        if trace.foreign is None:
            self._traced.add(key)
        else:
            self.fail(key, f"it runs {trace.foreign}")

    def is_traced(self, key: Hashable) -> bool:
        return key in self._traced

    def fail(self, key: Hashable, reason: str) -> None:
        """The cause may pass, so the next call tries again. Later tries come ever more rarely."""
        attempts = self._failures[key].attempts if key in self._failures else 0
        self._failures[key] = _Failure(reason, attempts + 1, min(4**attempts, _LONGEST_WAIT) - 1)

    def obstacle(self, model: nn.Module, key: Hashable) -> str | None:
        """Why this call should not try a capture."""
        if reason := self._obstacle(model) or device_obstacle(next(model.parameters()).device):
            return reason
        failure = self._failures.get(key)
        if failure is None or failure.calls_to_wait <= 0:
            return None
        failure.calls_to_wait -= 1
        return failure.reason

    def take(self, key: Hashable, fits: Callable[[_Graph], bool] = bool) -> _Graph | None:
        with self._lock:
            for at in reversed(range(len(self._idle))):
                if self._idle[at].key == key and fits(self._idle[at]):
                    return self._idle.pop(at)
        return None

    def put(self, graph: _Graph) -> None:
        with self._lock:
            self._failures.pop(graph.key, None)
            self._idle.append(graph)
            while len(self._idle) > _MOST_IDLE or sum(g.nbytes for g in self._idle) > self._budget:
                del self._idle[0 if graph.nbytes <= self._budget else -1]


def _torch_settings() -> tuple[object, ...]:
    """Those that a capture builds in, and that no Python variable holds."""
    flags = torch.backends.cuda  # those of attention serve every device
    return (
        *(torch.get_num_threads(), torch.get_default_dtype()),
        torch.are_deterministic_algorithms_enabled(),
        # torch 2.9 added this name, and refuses to read the older setting once it was used.
        getattr(flags.matmul, "fp32_precision", None) or torch.get_float32_matmul_precision(),
        *(flags.flash_sdp_enabled(), flags.mem_efficient_sdp_enabled()),
        *(flags.cudnn_sdp_enabled(), flags.math_sdp_enabled()),
    )


class Graphs(Generic[_Graph]):
    """`path` says how the latest call ran, and why."""

    def __init__(self, obstacle: Obstacle) -> None:
        self._obstacle = obstacle
        self.path = "not called yet"
        self._cache: GraphCache[_Graph] | None = None

    def cache(self, model: nn.Module) -> GraphCache[_Graph]:
        """The one for the model as it is now."""
        cache = self._cache
        if cache is None or not cache.holds(model):
            cache = self._cache = GraphCache(self._obstacle)
        return cache

    def clear(self) -> None:
        self._cache = None
