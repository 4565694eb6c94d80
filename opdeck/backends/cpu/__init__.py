"""The CPU as a complete backend, so that code written for a GPU runs on it."""

from __future__ import annotations

import os
import platform
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch.types import Device

from opdeck import op_builder
from opdeck._utils.devices import HOST_TRAITS
from opdeck._utils.pickles import pin_module
from opdeck.accelerator import DeviceProperties, TorchAccelerator
from opdeck.accelerator.events import HostEvent
from opdeck.accelerator.protocols import GraphLike, StreamLike
from opdeck.backends._common.memory_stats import stats_without_cache
from opdeck.graphs.capture_state import is_capturing

from . import limits, usage

if TYPE_CHECKING:  # few programs make a graph, so that code is imported by those that do
    from opdeck.graphs.recording import RecordedGraph

__all__ = ["CPUAccelerator", "HostEvent"]

_HOST = torch.device("cpu")  # a CPU tensor's device has no index
_DEVICE_NAMES = (str, torch.device)


class CPUAccelerator(TorchAccelerator):
    """The CPU, with streams, events, graphs and memory statistics.

    Each rank on the node counts as a device, so `current_device()` is `LOCAL_RANK`, but every
    `device(i)` is "cpu". Streams run immediately and in order, and events read the host's clock.

    Memory is the process's resident set, so a `torch.empty` counts once it is written to. Linux
    tracks the peak exactly. Elsewhere a thread samples it from the first reset on, every 2 ms (20
    on Windows). On Windows and Arm Linux, torch's allocator keeps freed pages until the next
    reading or `empty_cache()`. `total_memory()` and `available_memory()` respect cgroup limits.
    """

    name = "cpu"
    device_type = "cpu"
    priority: int | None = 0
    technologies: tuple[str | op_builder.Technology, ...] = ("cpp", "reference")
    communication_backend = "gloo"
    env_prefixes: tuple[str, ...] = ("GLOO_", "OMP_")
    capabilities: Mapping[str, bool] = {
        **dict.fromkeys(("fp16", "bf16", "fp64", "graphs", "graph_pools"), True),
        **dict.fromkeys(("memory_stats", "peak_memory", "empty_cache"), True),
        **dict.fromkeys(("concurrent_streams", "pinned_memory"), False),
    }
    traits = HOST_TRAITS
    _selected: int | None = None

    @classmethod
    def probe(cls) -> str:
        return f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"

    def device(self, device_index: Device = None, *, device: Device = None) -> torch.device:
        if device is not None or isinstance(device_index, _DEVICE_NAMES):
            self._index(device_index, device)
        return _HOST

    def device_count(self) -> int:
        return max(_count("LOCAL_WORLD_SIZE"), _count("LOCAL_RANK") + 1, self.current_device() + 1)

    def current_device(self) -> int:
        return _count("LOCAL_RANK") if self._selected is None else self._selected

    def set_device(self, device_index: Device = None, *, device: Device = None) -> None:
        self._selected = self._index(device_index, device)

    def synchronize(self, device_index: Device = None, *, device: Device = None) -> None:
        """Every op has finished when its call returns."""
        if device_index is not None or device is not None:
            self._index(device_index, device)

    def device_model(self, device_index: int | None = None) -> str:
        return limits.processor_name()

    def get_device_properties(
        self, device_index: Device = None, *, device: Device = None
    ) -> DeviceProperties:
        properties = super().get_device_properties(device_index, device=device)
        properties.multi_processor_count = limits.processor_count()
        properties.is_integrated = True
        return properties

    def default_generator(self, device_index: int | None = None) -> torch.Generator:
        return torch.default_generator

    @property
    def Event(self) -> type[HostEvent]:
        return HostEvent

    def memory_stats(self, device_index: Device = None, *, device: Device = None) -> dict[str, Any]:
        if device_index is not None or device is not None:
            self._index(device_index, device)
        return stats_without_cache(*usage.resident_and_peak())

    def reset_peak_memory_stats(
        self, device_index: Device = None, *, device: Device = None
    ) -> None:
        if device_index is not None or device is not None:
            self._index(device_index, device)
        usage.reset_peak()

    def total_memory(self, device_index: int | None = None) -> int:
        return limits.total_and_available()[0]

    def available_memory(self, device_index: int | None = None) -> int:
        return limits.total_and_available()[1]

    def empty_cache(self) -> None:
        usage.release_free_memory()

    def create_graph(self) -> RecordedGraph:
        from opdeck.graphs.recording import RecordedGraph
        from opdeck.graphs.replay.program import plan

        return RecordedGraph(plan)

    def graph_pool_handle(self) -> Hashable:
        return object()  # recorded graphs share no memory

    def capture_to_graph(
        self, graph: GraphLike, pool: Hashable = None, stream: StreamLike | None = None
    ) -> AbstractContextManager[Any]:
        from opdeck.graphs.recording import RecordedGraph

        if not isinstance(graph, RecordedGraph):
            raise TypeError(f"expected a graph from create_graph(), not {graph!r}")
        return graph.capture(self)

    def is_current_stream_capturing(self) -> bool:
        return is_capturing()


def _count(variable: str) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else 0


pin_module(__name__)
