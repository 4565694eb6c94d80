"""The base of tensor parallelism's forward hooks, and what a fast path may ask of any hook."""

from .pickling import TensorParallelPart


class ParallelHook(TensorParallelPart):
    backward_only = False  # it changes nothing without gradients, so a fused block may skip it
    is_replayable = True  # it only calls operators, so a graph may stand for it


def is_parallel_hook(hook: object) -> bool:
    return isinstance(hook, ParallelHook)


def is_backward_only(hook: object) -> bool:
    return isinstance(hook, ParallelHook) and hook.backward_only


def is_replayable(hook: object) -> bool:
    return isinstance(hook, ParallelHook) and hook.is_replayable
