"""A simulated asynchronous device, which finds on a CPU the bugs that otherwise need a GPU.

It registers through torch's hook for devices written in Python. It tracks the order between
streams and defers no computation. A missing wait is then an error that names both operators,
instead of a stale value somewhere later.
"""

from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import torch

from opdeck._utils import torch_internals as internals
from opdeck._utils.pickles import pin_module
from opdeck.accelerator import BackendUnavailableError, DeviceTraits, TorchAccelerator
from opdeck.accelerator.protocols import GraphLike, StreamLike

from .errors import StreamRaceError

if TYPE_CHECKING:  # every detection imports this module, so it leaves the rest for later
    from .graph import Graph

__all__ = ["SimAccelerator", "StreamRaceError"]


class SimAccelerator(TorchAccelerator):
    """Eight simulated devices, "sim:0" to "sim:7". It needs torch 2.10 or later.

    Creating one takes torch's only PrivateUse1 slot for the rest of the process, and patches
    `torch.UntypedStorage` and the device, stream and memory functions of `torch.accelerator`.

    Graph capture follows CUDA's rules. It fails if any thread synchronizes the device, or another
    thread uses the capturing stream. As before torch 2.13, other threads cannot draw random
    numbers during `capture_to_graph()`.

    Limits:

    - Tensors are dense. Memory statistics count them rounded up to 512 bytes, with no
      fragmentation or library workspace.
    - `pin_memory(x)` and a `DataLoader` pin, but `torch.empty(pin_memory=True)` and DDP's
      `find_unused_parameters` raise.
    - `torch.Generator(device="sim")`, `torch.accelerator.Graph` and resizing a storage raise.
    - `torch.Stream()` is always the default stream. A `torch.Event()` keeps no time and makes the
      host wait for nothing. Use the accelerator's `Stream` and `Event` instead.
    """

    name = "sim"
    device_type = "sim"
    priority: int | None = None
    communication_backend = "gloo"
    compile_backend = "aot_eager"
    capabilities: Mapping[str, bool] = dict.fromkeys(
        ("fp16", "bf16", "fp64", "graphs", "graph_pools", "pinned_memory"), True
    )
    traits = DeviceTraits(eager=True)

    def __init__(self) -> None:
        self.probe()
        from . import registration

        registration.register()

    @classmethod
    def probe(cls) -> str:
        if internals.python_devices is None:
            raise BackendUnavailableError(f"it needs torch 2.10 or later, not {torch.__version__}")
        holder = internals.added_device_name()
        if holder not in ("privateuseone", "sim"):
            raise BackendUnavailableError(f"{holder} holds torch's only slot for an added device")
        return "simulated devices"

    def set_memory_limit(self, size: int | str) -> None:
        """Set each device's `total_memory()`, in bytes or as text such as "512MiB"."""
        self.module.set_memory_limit(size)

    def select_rank_device(self, local_rank: int | None) -> None:
        if local_rank is not None:
            super().select_rank_device(local_rank % self.device_count())

    def create_graph(self) -> "Graph":
        from .graph import Graph

        return Graph(self)

    def graph_pool_handle(self) -> Hashable:
        return object()  # recorded graphs share no memory

    def capture_to_graph(
        self, graph: GraphLike, pool: Hashable = None, stream: StreamLike | None = None
    ) -> AbstractContextManager[None]:
        from opdeck.backends._common.graph_capture import capturing

        from .graph import Graph

        if not isinstance(graph, Graph):
            raise TypeError(f"expected a graph from create_graph(), not {graph!r}")
        return capturing(self, graph, pool, stream, capture_error_mode="thread_local")

    def _empty_pinned(self, like: torch.Tensor, layout: torch.memory_format) -> torch.Tensor:
        return torch.empty_like(like, memory_format=layout).pin_memory()


pin_module(__name__)
