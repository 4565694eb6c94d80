"""Intel Gaudi, on habana_frameworks, in eager or lazy mode. A process drives one card."""

import importlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch.types import Device

from opdeck.accelerator import BackendUnavailableError, TorchAccelerator
from opdeck.accelerator.protocols import GraphLike, StreamLike

__all__ = ["HPUAccelerator"]


def _habana(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"habana_frameworks.torch.{name}")
    except ModuleNotFoundError as error:
        if error.name != "habana_frameworks":
            raise
        raise BackendUnavailableError("habana_frameworks is not installed") from None


class HPUAccelerator(TorchAccelerator):
    """Intel Gaudi, through `habana_frameworks`.

    A process drives one card, so every `device(i)` is "hpu", as in DeepSpeed. Habana's `InUse` and
    `MaxInUse` are the allocated memory and its peak, and `Limit` is the reserved and total memory.

    Attributes:
        is_lazy: Whether `habana_frameworks` was started in lazy mode (`PT_HPU_LAZY_MODE`).
    """

    name = "hpu"
    device_type = "hpu"
    priority: int | None = 30
    communication_backend = "hccl"
    compile_backend: str | Callable[..., Any] = "hpu_backend"
    visibility_variables: tuple[str, ...] = ("HABANA_VISIBLE_MODULES",)
    env_prefixes: tuple[str, ...] = ("HCCL_", "PT_HPU_")
    capabilities: Mapping[str, bool] = {"fp64": False, "graph_pools": False}
    _capturing = False

    def __init__(self) -> None:
        _habana("core")  # registers the device's kernels with torch
        self.is_lazy = bool(_habana("utils.internal").is_lazy())

    @property
    def module(self) -> Any:
        return _habana("hpu")

    @classmethod
    def probe(cls) -> str:
        count = _habana("hpu").device_count()
        if count < 1 or not _habana("hpu").is_available():
            raise BackendUnavailableError("habana_frameworks sees no device that it can use")
        mode = "lazy" if _habana("utils.internal").is_lazy() else "eager"
        return f"{count} device{'s' if count > 1 else ''}, {mode} mode"

    def _detect_capability(self, capability: str) -> bool:
        if capability == "graphs":  # eager mode has torch.compile instead
            return self.is_lazy
        if capability == "fp16":
            return bool(_habana("utils.experimental")._is_fp16_supported())
        return super()._detect_capability(capability)

    def resolves_data_dependency(self) -> bool:
        return True

    def handles_memory_backpressure(self) -> bool:
        return True

    def device(self, device_index: Device = None, *, device: Device = None) -> torch.device:
        if device_index is not None or device is not None:
            self._index(device_index, device)
        return torch.device("hpu")  # the process's card, whatever its number

    def current_device_name(self) -> str:
        return f"hpu:{self.current_device()}"

    def mark_step(self) -> None:
        if self.is_lazy:
            _habana("core").mark_step()

    def synchronize(self, device_index: Device = None, *, device: Device = None) -> None:
        if device_index is not None or device is not None:
            self._index(device_index, device)
        self.mark_step()
        self.module.synchronize()

    def default_generator(self, device_index: int | None = None) -> torch.Generator:
        return self.module.random.default_generators[0]

    def get_rng_state(self, device_index: Device = None, *, device: Device = None) -> torch.Tensor:
        if device_index is not None or device is not None:
            self._index(device_index, device)
        return self.module.random.get_rng_state(0)  # the one generator, whatever the card's number

    def set_rng_state(
        self, new_state: torch.Tensor, device_index: Device = None, *, device: Device = None
    ) -> None:
        if device_index is not None or device is not None:
            self._index(device_index, device)
        self.module.random.set_rng_state(new_state, 0)

    def memory_stats(self, device_index: Device = None, *, device: Device = None) -> dict[str, Any]:
        stats = super().memory_stats(self._index(device_index, device))
        return {
            **stats,
            "allocated_bytes.all.current": stats["InUse"],
            "allocated_bytes.all.peak": stats["MaxInUse"],
            "reserved_bytes.all.current": stats["Limit"],  # the whole pool is taken at start-up
            "reserved_bytes.all.peak": stats["Limit"],
        }

    def total_memory(self, device_index: int | None = None) -> int:
        return int(self.memory_stats(device_index)["Limit"])

    def is_current_stream_capturing(self) -> bool:
        return self._capturing

    @contextmanager
    def capture_to_graph(
        self, graph: GraphLike, pool: Hashable = None, stream: StreamLike | None = None
    ) -> Iterator[None]:
        with super().capture_to_graph(graph, pool, stream):
            self._capturing = True
            try:
                yield
            finally:
                self._capturing = False

    def communication_backend_name(self) -> str:
        _habana("distributed.hccl")  # registers it with torch.distributed
        return super().communication_backend_name()
