"""Captures a graph that is shaped like `torch.cuda.CUDAGraph`, safely beside other threads.

`torch.cuda.graph` takes no lock, fails if another thread pins memory or waits for its own stream,
and after a failure leaves its stream current and, before torch 2.13, the generator unusable.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Protocol, cast

import torch

from opdeck._utils.errors import tolerating
from opdeck._utils.torch_internals import abandon_graph_pool
from opdeck.accelerator import Accelerator
from opdeck.accelerator.protocols import GraphLike, StreamLike
from opdeck.graphs.capture_state import device_capture_lock, this_thread


class _Graph(Protocol):
    def capture_begin(self, pool: Hashable = None, **options: str) -> None: ...

    def capture_end(self) -> None: ...

    def reset(self) -> None: ...


@contextmanager
def capturing(
    accelerator: Accelerator,
    graph: GraphLike,
    pool: Hashable,
    stream: StreamLike | None,
    **options: str,
) -> Iterator[None]:
    """`options` are those of `capture_begin`."""
    accelerator.require("graphs")
    if accelerator.is_current_stream_capturing():
        raise RuntimeError("a graph capture is already under way")
    own = cast(_Graph, graph)
    if stream is None:
        stream = _stream_for(accelerator, accelerator.current_device())
    if pool is None:  # a failed graph would not tell its own
        pool = accelerator.graph_pool_handle()
    with device_capture_lock, accelerator.stream(stream):
        accelerator.synchronize()
        accelerator.empty_cache()  # a capture that runs out of memory cannot
        _begin(accelerator, partial(own.capture_begin, pool=pool, **options))
        try:
            yield
        except BaseException:
            with tolerating(RuntimeError):  # it would only hide the cause
                _end(accelerator, own, pool, options)
            own.reset()
            raise
        _end(accelerator, own, pool, options)


@cache
def _stream_for(accelerator: Accelerator, device_index: int) -> StreamLike:
    """torch deals out a few streams in turn, and programs seldom ask for the urgent ones.

    It is kept, since the vendor's matrix library holds a workspace for each stream that it meets.
    """
    return accelerator.Stream(device=device_index, priority=-1)


def _begin(accelerator: Accelerator, capture_begin: Callable[[], None]) -> None:
    """A graph takes over the generator's state, so one that draws nothing is handed a copy."""
    if this_thread.may_draw:
        return capture_begin()
    generator = accelerator.default_generator()
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        capture_begin()
    finally:
        generator.graphsafe_set_state(state)


def _end(accelerator: Accelerator, graph: _Graph, pool: Hashable, options: dict[str, str]) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        abandon_graph_pool(accelerator.device_type, accelerator.current_device(), pool)
        if this_thread.may_draw:
            with tolerating(RuntimeError):
                _release_generator(accelerator, options)
        raise


def _release_generator(accelerator: Accelerator, options: dict[str, str]) -> None:
    """Only the end of a successful capture does so."""
    graph, scratch = accelerator.create_graph(), torch.empty(1, device=accelerator.device())
    graph.capture_begin(**options)
    scratch.zero_()  # torch warns of an empty graph
    graph.capture_end()
