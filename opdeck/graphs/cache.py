"""Keeps a model's graphs from call to call, and drops them when the model changes."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn

from opdeck.accelerator.selection import accelerator_for

from .capture import CaptureError, device_obstacle
from .guards.guard import Attribute, Guard
from .guards.tensors import addresses_of, storage_of
from .guards.trace import Trace, UnsupportedCode

_MOST_IDLE = 32
# Idle graphs may hold so many bytes, or a quarter of the weights' if that is more.
_LEAST_BUDGET = 512 << 20
_LONGEST_WAIT = 1024
# Once a value has been replaced by an equal one, a guard has to take its slow path. Building a new
# guard costs as much as this many slow checks.
_SLOW_CHECKS_BEFORE_REBUILD = 4


class Graph(Protocol):
    key: Hashable

    @property
    def nbytes(self) -> int: ...


_Graph = TypeVar("_Graph", bound=Graph)
# Returns the reason why the model, as it is now, can have no graph, or else None.
Obstacle = Callable[[nn.Module], str | None]


@dataclass
class _Failure:
    reason: str
    attempts: int
    calls_to_wait: int


class GraphCache(Generic[_Graph]):
    """The idle graphs of a model in one state, with the guard that defines that state.

    A caller takes a graph out while it uses it, so threads never share one. A `key` names a kind of
    pass, such as a decoding step of one batch size. Before a decoding step is captured, its key is
    first traced (`add_trace`) and then verified (`verifying`).
    """

    def __init__(self, obstacle: Obstacle) -> None:
        self._obstacle = obstacle
        self.times_seen: Counter[Hashable] = Counter()
        self.captured = 0
        self._traced: set[Hashable] = set()
        self._verified: set[Hashable] = set()
        self._failures: dict[Hashable, _Failure] = {}
        self._guard: Guard | None = None
        self._slow_checks = 0  # in a row
        self._settings = _torch_settings()
        self._unread: set[Attribute] | None = None
        self._addresses: set[int] = set()  # of the model's tensors when it was first traced
        self._budget = _LEAST_BUDGET
        self._held_by_earlier = (0, 0)  # the graphs and bytes of the model's earlier states
        self._idle: list[_Graph] = []
        self._lock = threading.RLock()  # a finalizer may give a graph back

    def holds(self, model: nn.Module) -> bool:
        """Whether the model and torch's settings are still as they were when it was traced."""
        is_set_alike = self._settings == _torch_settings()
        return is_set_alike and self.difference(model, self._unread or ()) is None

    def note_read(self, model: nn.Module, tensors: Iterable[Tensor]) -> None:
        """Notes the tensors that a pass gave to operators. It must follow `add_trace`.

        A tensor attribute that no pass reads may then be replaced without ending this cache, as
        some models do at each prompt.
        """
        assert self._guard is not None
        read, attributes = set(map(storage_of, tensors)), self._guard.tensor_attributes(model)
        unread = {name for name, tensor in attributes.items() if storage_of(tensor) not in read}
        with self._lock:
            self._unread = unread if self._unread is None else self._unread & unread

    def difference(self, model: nn.Module, unread: Collection[Attribute] = ()) -> str | None:
        """The name of something guarded that has changed, or None."""
        if (guard := self._guard) is None or guard.holds(model):
            return None
        with self._lock:
            guard = self._guard or guard  # another thread may have added a trace
            difference = guard.difference(model, unread)
            self._slow_checks = 0 if difference else self._slow_checks + 1
            if self._slow_checks == _SLOW_CHECKS_BEFORE_REBUILD:
                self._guard, self._slow_checks = Guard(guard.trace, model, tensors=True), 0
        return difference

    def add_trace(self, model: nn.Module, key: Hashable, trace: Trace) -> None:
        """Extends the guard to the code of `trace`. Unsupported code counts as a failure of `key`.

        `trace.unsupported` is final only afterwards, since the guard may find that it cannot watch
        all that the trace's user code reads.
        """
        with self._lock:
            whole = Trace()
            whole.include(trace)
            if trace.unsupported is not None:  # watching its counters would only end this cache
                whole.user_lines, whole.arguments = {}, {}
            if self._guard is not None:
                whole.include(self._guard.trace)
            else:
                self._addresses = addresses_of(model)
                self._budget = max(_LEAST_BUDGET, sum(p.nbytes for p in model.parameters()) // 4)
            if self._guard is None or whole.size > self._guard.trace.size:
                self._guard = Guard(whole, model, tensors=True)
            trace.unsupported = trace.unsupported or self._guard.obstacle
        if trace.unsupported is None:
            self._traced.add(key)
        else:
            self.fail(key, f"it runs {trace.unsupported}")

    def is_traced(self, key: Hashable) -> bool:
        return key in self._traced

    @contextlib.contextmanager
    def verifying(self, model: nn.Module, key: Hashable) -> Iterator[None]:
        """Checks that the traced pass in the `with` block changes nothing that is guarded.

        If so, no later pass will either, since each starts from the same state. That spares any
        analysis of how values flow through the code.
        """
        assert self._guard is not None
        guard = self._guard
        # Random draws are checked only if user code ran, since another thread's draws look the
        # same.
        devices = {"cpu", next(model.parameters()).device.type} if guard.trace.user_lines else set()
        has_written, generators = guard.watch_writes(), _generator_states(devices)
        yield
        if difference := self.difference(model):
            self.fail(key, f"each step changes {difference}")
        elif has_written():
            self.fail(key, "each step changes one of its tensors")
        elif generators != _generator_states(devices):
            self.fail(key, "each step draws random numbers")
        else:
            self._verified.add(key)

    @contextlib.contextmanager
    def on_traced_lines(self) -> Iterator[None]:
        """Raises `CaptureError` in place of any line of user code that has not been traced.

        It goes around a capture's extra passes, which user code must not be able to notice.
        """
        assert self._guard is not None
        known = self._guard.trace.user_lines
        trace = Trace(allows_user_code=True)
        try:
            with trace.recording(strict=True, lines=known) if known else contextlib.nullcontext():
                yield
        except UnsupportedCode as stop:
            raise CaptureError(f"it runs {stop}") from None

    @contextlib.contextmanager
    def undoing_changes(self) -> Iterator[None]:
        """Restores any collection that user code changes in the block, and fails the capture.

        A line that was harmless when it was traced may append to a list in an extra pass.
        """
        assert self._guard is not None
        undo = self._guard.checkpoint()
        try:
            yield
        finally:
            changed = undo()
        if changed is not None:
            raise CaptureError(f"its capture changed {changed}")

    def is_verified(self, key: Hashable) -> bool:
        return key in self._verified

    def forget(self, key: Hashable) -> None:
        """Has the pass traced and verified again, since it now takes another branch."""
        self._traced.discard(key)
        self._verified.discard(key)

    def reason(self, key: Hashable) -> str | None:
        """Why the latest attempt at a capture failed."""
        return failure.reason if (failure := self._failures.get(key)) else None

    def fail(self, key: Hashable, reason: str) -> None:
        """Records a failure. The next call tries again, and later ones back off exponentially."""
        attempts = self._failures[key].attempts if key in self._failures else 0
        self._failures[key] = _Failure(reason, attempts + 1, min(4**attempts, _LONGEST_WAIT) - 1)

    def obstacle(self, model: nn.Module, key: Hashable) -> str | None:
        """Why this call should not attempt a capture. Asking counts as one call of a back-off."""
        if reason := self._obstacle(model) or device_obstacle(next(model.parameters()).device):
            return reason
        failure = self._failures.get(key)
        if failure is None or failure.calls_to_wait <= 0:
            return None
        failure.calls_to_wait -= 1
        return failure.reason

    def take(self, key: Hashable, fits: Callable[[_Graph], bool] = bool) -> _Graph | None:
        """Removes and returns the most recently used idle graph with that key that `fits`."""
        with self._lock:
            for at in reversed(range(len(self._idle))):
                if self._idle[at].key == key and fits(self._idle[at]):
                    return self._idle.pop(at)
        return None

    def put(self, graph: _Graph) -> None:
        """Keeps a graph for later, and evicts the oldest ones that exceed the limits."""
        with self._lock:
            self._failures.pop(graph.key, None)
            self._idle.append(graph)
            earlier_graphs, earlier_bytes = self._held_by_earlier
            most, budget = _MOST_IDLE - earlier_graphs, self._budget - earlier_bytes
            while len(self._idle) > most or sum(g.nbytes for g in self._idle) > budget:
                # A graph that cannot fit is dropped itself, and evicts no other.
                del self._idle[0 if graph.nbytes <= budget else -1]

    def share_with(
        self, earlier: "list[GraphCache[_Graph]]", model: nn.Module
    ) -> "list[GraphCache[_Graph]]":
        """Chooses the caches of the model's `earlier` states that stay alive beside this one.

        They are given latest first, and together get half of the limits. One whose graphs read
        weights that the model no longer has is dropped.
        """
        addresses = addresses_of(model)
        kept, count, nbytes = [], 0, 0
        for cache in earlier:
            idle = list(cache._idle)
            more, larger = count + len(idle), nbytes + sum(graph.nbytes for graph in idle)
            fits = 2 * more <= _MOST_IDLE and 2 * larger <= cache._budget
            if idle and fits and cache._addresses <= addresses:
                kept.append(cache)
                count, nbytes = more, larger
        self._held_by_earlier = count, nbytes
        return kept


def _generator_states(device_types: set[str]) -> list[list[int]]:
    accelerators = filter(None, map(accelerator_for, sorted(device_types)))
    return [accelerator.get_rng_state().tolist() for accelerator in accelerators]


def _torch_settings() -> tuple[object, ...]:
    """The global settings that a capture builds in, and that no guard can see in Python."""
    flags = torch.backends.cuda  # those of attention serve every device
    return (
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        # torch 2.9 added this name, and refuses to read the older setting once it was used.
        getattr(flags.matmul, "fp32_precision", None) or torch.get_float32_matmul_precision(),
        flags.flash_sdp_enabled(),
        flags.mem_efficient_sdp_enabled(),
        flags.cudnn_sdp_enabled(),
        flags.math_sdp_enabled(),
    )


class Graphs(Generic[_Graph]):
    """A model's graph caches, one for each state that it was recently in.

    `path` says how the latest call ran and why, for `execution_path`.
    """

    def __init__(self, obstacle: Obstacle) -> None:
        self._obstacle = obstacle
        self.path = "not called yet"
        self._cache: GraphCache[_Graph] | None = None
        self._earlier: list[GraphCache[_Graph]] = []

    def cache(self, model: nn.Module) -> GraphCache[_Graph]:
        """The cache for the model as it is now. Switching an adapter back finds an earlier one."""
        latest, earlier = self._cache, self._earlier
        if latest is not None and latest.holds(model):
            return latest
        found = (cache for cache in earlier if cache.holds(model))
        cache = next(found, None) or GraphCache(self._obstacle)
        others = [each for each in (latest, *earlier) if each is not None and each is not cache]
        kept = cache.share_with(others, model) if others else []
        self._cache, self._earlier = cache, kept
        return cache

    def clear(self) -> None:
        self._cache, self._earlier = None, []
