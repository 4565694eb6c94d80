"""The base class of tensor parallelism's forward hooks, and what fast paths may ask of a hook."""

from .pickling import TensorParallelPart


class ParallelHook(TensorParallelPart):
    backward_only = False  # if it does nothing without gradients, a fused block may skip it
    is_replayable = True  # if it only calls operators, a graph may record and replace it


def is_parallel_hook(hook: object) -> bool:
    return isinstance(hook, ParallelHook)


def is_backward_only(hook: object) -> bool:
    return isinstance(hook, ParallelHook) and hook.backward_only


def is_replayable(hook: object) -> bool:
    return isinstance(hook, ParallelHook) and hook.is_replayable
