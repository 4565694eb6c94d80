"""Captures a graph that is shaped like `torch.cuda.CUDAGraph`, safely beside other threads.

`torch.cuda.graph` takes no lock, fails if another thread pins memory or waits for its own stream,
and after a failure leaves its stream current and, before torch 2.13, the generator unusable.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Protocol, cast

import torch

from opdeck._utils.errors import tolerating
from opdeck._utils.torch_internals import abandon_graph_pool
from opdeck.accelerator import Accelerator
from opdeck.accelerator.protocols import GraphLike, StreamLike
from opdeck.graphs.capture_state import device_capture_lock, this_thread
from opdeck.graphs.garbage import collecting_no_garbage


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
    if pool is None:  # a failed graph cannot report its pool, which must then be released
        pool = accelerator.graph_pool_handle()
    is_own_stream = stream is None
    if stream is None:
        stream = _stream_for(accelerator, accelerator.current_device())
    # A collection may destroy an old graph, and that ends a capture.
    with device_capture_lock, accelerator.stream(stream), collecting_no_garbage():
        try:
            if is_own_stream and accelerator.device_type == "cuda":
                # The graphs of one stream would share cuBLAS's workspace, which torch frees with
                # any one of them. It is freed now, so that this graph allocates its own.
                _capture_and_drop(accelerator, options)
            accelerator.synchronize()
            accelerator.empty_cache()  # the allocator cannot free its cache during a capture
            with _capture(accelerator, cast(_Graph, graph), pool, options):
                yield
        except BaseException:
            if this_thread.may_draw:  # only a capture that succeeds gives the generator back
                with tolerating(RuntimeError):
                    _capture_and_drop(accelerator, options)
            raise


@cache
def _stream_for(accelerator: Accelerator, device_index: int) -> StreamLike:
    """torch hands out streams from a small pool, and programs seldom use high-priority ones."""
    return accelerator.Stream(device=device_index, priority=-1)


def _capture_and_drop(accelerator: Accelerator, options: dict[str, str]) -> None:
    graph, scratch = accelerator.create_graph(), torch.empty(1, device=accelerator.device())
    with (
        accelerator.stream(_stream_for(accelerator, accelerator.current_device())),
        _capture(accelerator, graph, accelerator.graph_pool_handle(), options),
    ):
        scratch.zero_()  # torch warns of an empty graph
    graph.reset()


@contextmanager
def _capture(
    accelerator: Accelerator, graph: _Graph, pool: Hashable, options: dict[str, str]
) -> Iterator[None]:
    with _protecting_generator(accelerator):
        graph.capture_begin(pool=pool, **options)
    try:
        yield
    except BaseException:
        with tolerating(RuntimeError):  # it would only hide the cause
            _end(accelerator, graph, pool)
        graph.reset()
        raise
    _end(accelerator, graph, pool)


@contextmanager
def _protecting_generator(accelerator: Accelerator) -> Iterator[None]:
    """Gives a capture without random operators a copy of the generator's state to take over.

    CUDA from torch 2.13 on shares the state instead. There, another thread's draws from a copy
    would be repeated afterwards.
    """
    is_shared = accelerator.device_type == "cuda" and torch.__version__ >= "2.13"
    if is_shared or this_thread.may_draw:
        yield
        return
    generator = accelerator.default_generator()
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)


def _end(accelerator: Accelerator, graph: _Graph, pool: Hashable) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        abandon_graph_pool(accelerator.device_type, accelerator.current_device(), pool)
        raise
