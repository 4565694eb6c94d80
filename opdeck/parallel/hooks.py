"""The base of tensor parallelism's forward hooks, and what a fast path may ask of any hook."""

from .pickling import TensorParallelPart


class ParallelHook(TensorParallelPart):
    backward_only = False  # it changes nothing without gradients, so a fused block may skip it
    is_replayable = True  # it only calls operators, so a graph may stand for it


def is_parallel_hook(hook: object) -> bool:
    return _found(hook) is not None


def is_backward_only(hook: object) -> bool:
    return getattr(hook, "backward_only", False)


def is_replayable(hook: object) -> bool:
    return getattr(getattr(hook, "__self__", hook), "is_replayable", False)


def _found(hook: object) -> object:
    owner = getattr(hook, "__self__", hook)
    return owner if type(owner).__module__.startswith("opdeck.parallel") else None
