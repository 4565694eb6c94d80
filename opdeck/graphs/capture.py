"""Captures a function as a graph, on whichever accelerator serves its device.

A lazy device such as XLA has no graphs, but caches a compiled program for each set of shapes. There
a "replay" runs the function again, and the fixed shapes make it find the same program.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

import torch

from opdeck._utils.devices import traits_of
from opdeck._utils.errors import is_interruption
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import Args, Kwargs, OpOverload, TorchDispatchMode, tree_map_only
from opdeck.accelerator import Accelerator
from opdeck.accelerator.errors import describe
from opdeck.accelerator.protocols import GraphLike
from opdeck.accelerator.selection import accelerator_for

from .capturable import capturable
from .capture_state import device_capture_lock, this_thread
from .replay.program import native_library

_HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)
# What torch and a model's code raise for code or arguments that a graph cannot take.
_FAILURES = (
    *(RuntimeError, MemoryError, TypeError, ValueError, LookupError, AttributeError),
    *(AssertionError, ArithmeticError),
)

_Results = TypeVar("_Results")


class CaptureError(Exception):
    """A capture failed or was refused. The caller falls back to the model's own code."""


@contextlib.contextmanager
def capture_errors() -> Iterator[None]:
    """Turns the block's errors into `CaptureError`, but for those of a signal handler."""
    try:
        yield
    except _FAILURES as error:
        if is_interruption(error):
            raise
        raise CaptureError(f"its capture failed: {describe(error)}") from error


def require_same(replayed: object, expected: object, what: str) -> None:
    """Requires equal bits, since a graph runs the same kernels on the same values."""
    ours, theirs = tensors_in(replayed), tensors_in(expected)
    if len(ours) != len(theirs) or not all(map(_are_same, ours, theirs)):
        raise CaptureError(f"its capture failed: its results differ from {what}")


def require_close(replayed: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    """For results of different kernels. Even half precision stays well within this bound."""
    ours, theirs = (tensor.float().nan_to_num(0, 0, 0) for tensor in (replayed, expected))
    if ours.shape != theirs.shape or bool((ours - theirs).norm() > 0.1 * theirs.norm()):
        raise CaptureError(f"its capture failed: its results differ from {what}")


def _are_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def device_obstacle(device: torch.device) -> str | None:
    """Why no graph can be captured on that device, or None."""
    accelerator = accelerator_for(device.type)
    if accelerator is None or not (
        accelerator.supports("graphs") or accelerator.traits.compiles_steps
    ):
        return f"{device.type} has no graphs"
    if device.type != "cpu":
        is_current = device.index == accelerator.current_device()
        return None if is_current else f"{device} is not the current device"
    return None if native_library() else "replaying needs the native kernels"


@contextlib.contextmanager
def persistent_tensors() -> Iterator[None]:
    """Tensors that outlive a call are made in this block, outside inference mode.

    A later call that is not in inference mode could not write to them otherwise.
    """
    with torch.inference_mode(False), torch.no_grad():
        yield


def snapshot_of(tensors: Iterable[torch.Tensor]) -> Callable[[], None]:
    """Returns a function that restores these tensors' present values."""
    kept = [(tensor, tensor.clone()) for tensor in tensors]

    def restore() -> None:
        for tensor, before in kept:
            tensor.copy_(before)

    return restore


def capture(
    function: Callable[[], _Results], device: torch.device
) -> tuple[Callable[[], None], _Results]:
    """Returns the function that replays the graph, and the results that each replay overwrites."""
    accelerator = accelerator_for(device.type)
    assert accelerator is not None  # or `device_obstacle` would have given a reason
    if accelerator.traits.compiles_steps:
        return _capture_lazily(function, accelerator.mark_step)
    graph = accelerator.create_graph()
    if device.type == "cpu":
        with persistent_tensors(), accelerator.capture_to_graph(graph):
            results = function()
        return partial(accelerator.replay_graph, graph), results

    function = capturable(function)
    with persistent_tensors():
        with _WarmUp():  # kernels cannot be built in a capture
            function()
        with device_capture_lock, _without_random_draws(), accelerator.capture_to_graph(graph):
            results = function()
    return partial(_replay, accelerator, graph, function), results


def as_captured(function: Callable[[], _Results], device: torch.device) -> _Results:
    """Runs eagerly the very operators that `capture` would record."""
    is_as_it_is = device.type == "cpu" or traits_of(device.type).compiles_steps
    with persistent_tensors():
        return function() if is_as_it_is else capturable(function)()


def _replay(accelerator: Accelerator, graph: GraphLike, holder_of_constants: object) -> None:
    """The last argument only keeps alive the constants that the graph reads."""
    accelerator.replay_graph(graph)


@contextlib.contextmanager
def _without_random_draws() -> Iterator[None]:
    """These graphs draw no random numbers, so other threads may keep using the generator."""
    this_thread.may_draw = False
    try:
        yield
    finally:
        this_thread.may_draw = True


def _capture_lazily(
    function: Callable[[], _Results], mark_step: Callable[[], None]
) -> tuple[Callable[[], None], _Results]:
    """Traces the function at each replay. No shape changes, so the device compiles it once."""

    def replay() -> None:
        with persistent_tensors():
            for result, fresh in zip(tensors_in(results), tensors_in(function()), strict=True):
                result.copy_(fresh)
        mark_step()

    with persistent_tensors():
        results = tree_map_only(torch.Tensor, torch.Tensor.clone, function())
    return replay, results


def needs_host(operator: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    """Whether the operator gives Python a tensor's value, or a shape that depends on one."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    return not _HOST_READS.isdisjoint(operator.tags) and kwargs.get("output_size") is None


class _WarmUp(TorchDispatchMode):
    """Goes around the eager run before a device's capture, and refuses what it could not replay."""

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if needs_host(func, args, kwargs or {}):
            raise RuntimeError(f"{func} needs a tensor's values on the host")
        results = func(*args, **(kwargs or {}))
        # A replay would read the host's memory again, long after it was freed.
        if func in _COPIES and len({t.device for t in tensors_in((args, results))}) > 1:
            raise RuntimeError(f"{func} copies between devices")
        return results
