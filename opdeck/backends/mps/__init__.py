"""Apple GPUs, on torch.mps: one device with one queue."""

import platform
from collections.abc import Mapping
from typing import Any

import torch
from torch.types import Device

from opdeck.accelerator import (
    BackendUnavailableError,
    DeviceProperties,
    DeviceTraits,
    TorchAccelerator,
)

__all__ = ["MPSAccelerator"]


class _Event:
    """torch.mps.Event, taking the stream arguments that other devices' events take."""

    def __init__(
        self,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> None:
        self._event = torch.mps.Event(enable_timing=enable_timing)

    def record(self, stream: object = None) -> None:
        self._event.record()

    def wait(self, stream: object = None) -> None:
        self._event.wait()

    def query(self) -> bool:
        return self._event.query()

    def synchronize(self) -> None:
        self._event.synchronize()

    def elapsed_time(self, end_event: "_Event") -> float:
        return self._event.elapsed_time(end_event._event)


class MPSAccelerator(TorchAccelerator):
    """Apple GPUs, through `torch.mps`. There is one device, and its streams share one queue."""

    name = "mps"
    device_type = "mps"
    priority: int | None = 20
    communication_backend = "gloo"  # for CPU tensors only, hence no "collectives"
    env_prefixes: tuple[str, ...] = ("PYTORCH_MPS_", "PYTORCH_ENABLE_MPS_FALLBACK")
    capabilities: Mapping[str, bool] = {
        **dict.fromkeys(("fp16", "memory_stats"), True),
        **dict.fromkeys(("fp64", "collectives", "concurrent_streams", "peak_memory"), False),
        "pinned_memory": False,  # memory is unified
    }
    traits = DeviceTraits(eager=True)

    @classmethod
    def probe(cls) -> str:
        try:
            return super().probe()
        except BackendUnavailableError:
            if torch.backends.mps.is_built():
                raise
        raise BackendUnavailableError(f"torch {torch.__version__} is built without MPS")

    def _detect_capability(self, capability: str) -> bool:
        if capability == "bf16":
            return bool(torch.backends.mps.is_macos_or_newer(14, 0))
        return super()._detect_capability(capability)

    @property
    def Event(self) -> type[_Event]:
        return _Event

    def synchronize(self, device_index: Device = None, *, device: Device = None) -> None:
        if device_index is not None or device is not None:
            self._index(device_index, device)
        self.module.synchronize()

    def device_model(self, device_index: int | None = None) -> str:
        return getattr(torch.backends.mps, "get_name", lambda: "Apple GPU")()  # not in torch 2.8

    def get_device_properties(
        self, device_index: Device = None, *, device: Device = None
    ) -> DeviceProperties:
        properties = super().get_device_properties(device_index, device=device)
        if hasattr(torch.backends.mps, "get_core_count"):  # not in torch 2.8
            properties.multi_processor_count = torch.backends.mps.get_core_count()
        properties.is_integrated = platform.machine() == "arm64"
        return properties

    def fingerprint(self) -> str:
        return f"{super().fingerprint()}, macOS {platform.mac_ver()[0]}"

    def default_generator(self, device_index: int | None = None) -> torch.Generator:
        return self.module._get_default_mps_generator()

    def memory_stats(self, device_index: Device = None, *, device: Device = None) -> dict[str, Any]:
        if device_index is not None or device is not None:
            self._index(device_index, device)
        return {
            "allocated_bytes.all.current": self.module.current_allocated_memory(),
            "reserved_bytes.all.current": self.module.driver_allocated_memory(),
        }

    def total_memory(self, device_index: int | None = None) -> int:
        return int(self.module.recommended_max_memory())
