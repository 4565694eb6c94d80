"""Streams, events and graphs."""

from abc import abstractmethod
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch.types import Device

from ..errors import UnsupportedError
from ..protocols import GraphLike, StreamLike
from .devices import DeviceMembers


class StreamMembers(DeviceMembers):
    @property
    @abstractmethod
    def Stream(self) -> type[Any]:
        """The stream class, which takes the arguments of `torch.cuda.Stream`."""

    @property
    @abstractmethod
    def Event(self) -> type[Any]:
        """The event class, which takes the arguments of `torch.cuda.Event`.

        It ignores `blocking`, `interprocess` and `external` if the device has no such option.
        """

    @abstractmethod
    def stream(self, stream: StreamLike | None) -> AbstractContextManager[Any]:
        """Make `stream` current inside a `with` block. None leaves the current one."""

    def set_stream(self, stream: StreamLike | None) -> None:
        """Make `stream` this thread's current one. None leaves the current one."""
        raise UnsupportedError(f"the {self.name} backend has no set_stream(): use stream()")

    @abstractmethod
    def current_stream(self, device_index: Device = None, *, device: Device = None) -> Any: ...

    @abstractmethod
    def default_stream(self, device_index: Device = None, *, device: Device = None) -> Any: ...

    def record_stream(self, tensor: torch.Tensor, stream: StreamLike) -> None:
        """Keep `tensor`'s memory from being reused until `stream` has finished with it."""
        if self.supports("concurrent_streams"):  # one queue is in order by itself
            tensor.record_stream(cast(torch.Stream, stream))

    def mark_step(self) -> None:
        """Launch the work that a lazy device has queued. On an eager device this does nothing.

        Call it once in each training step, after the optimizer.
        """
        return

    # Graphs: a backend with "graphs" overrides create_graph and capture_to_graph

    def is_graph_capture_supported(self) -> bool:
        return self.supports("graphs")

    def is_current_stream_capturing(self) -> bool:
        return False

    def create_graph(self) -> Any:
        """An empty graph, like `torch.cuda.CUDAGraph()`. It needs "graphs"."""
        self.require("graphs")
        raise NotImplementedError(f"{type(self).__name__} must define create_graph()")

    def graph_pool_handle(self) -> Hashable:
        """A new pool, for graphs to share through `capture_to_graph(pool=...)`."""
        self.require("graph_pools")
        raise UnsupportedError(f"the {self.name} backend has no pool handles: use graph.pool()")

    def capture_to_graph(
        self, graph: GraphLike, pool: Hashable = None, stream: StreamLike | None = None
    ) -> AbstractContextManager[Any]:
        """Record the work of a `with` block in `graph`. It needs "graphs".

        Args:
            graph: From `create_graph()`. The recorded work takes effect at each replay.
            pool: From `graph_pool_handle()`, to share memory with other graphs. It needs
                "graph_pools".
            stream: The stream to capture on. By default the backend chooses one.
        """
        self.require("graphs")
        raise NotImplementedError(f"{type(self).__name__} must define capture_to_graph()")

    def replay_graph(self, graph: GraphLike) -> None:
        """Run the captured work again, on the same tensors."""
        self.require("graphs")
        graph.replay()
