"""Intel GPUs, on torch.xpu."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager

import torch
from torch.types import Device

from opdeck import op_builder
from opdeck.accelerator import (
    BackendUnavailableError,
    DeviceProperties,
    DeviceTraits,
    TorchAccelerator,
)
from opdeck.accelerator.errors import UnusableDeviceError
from opdeck.accelerator.protocols import GraphLike, StreamLike
from opdeck.backends._common.gpu_check import check_gpu

from . import ipex

__all__ = ["XPUAccelerator"]

# CUDA's fields, and what torch.xpu calls them. Its earlier releases lack some.
_PROPERTY_NAMES = {
    "multi_processor_count": "gpu_subslice_count",
    "shared_memory_per_block": "local_mem_size",
    "L2_cache_size": "last_level_cache_size",
    "is_integrated": "is_integrated_gpu",
}


class XPUAccelerator(TorchAccelerator):
    """Intel GPUs, through `torch.xpu`.

    intel-extension-for-pytorch is optional. It is imported only if its release matches torch's.

    Attributes:
        ipex: That extension's module, or None if it is not in use.
    """

    name = "xpu"
    device_type = "xpu"
    priority: int | None = 25
    communication_backend = "xccl"
    technologies: tuple[str | op_builder.Technology, ...] = ("triton", "reference")
    visibility_variables: tuple[str, ...] = ("ZE_AFFINITY_MASK",)
    env_prefixes: tuple[str, ...] = ("CCL_", "FI_")
    capabilities: Mapping[str, bool] = {"pinned_memory": True}
    traits = DeviceTraits(eager=True, packed_int4_dims=2)

    def __init__(self) -> None:
        self.ipex = ipex.load()

    @classmethod
    def probe(cls) -> str:
        try:
            found = super().probe()
            check_gpu(torch.xpu, _check_usable)
            return "; ".join([found, *ipex.status()])
        except UnusableDeviceError:
            raise
        except BackendUnavailableError as error:
            built = torch.version.xpu is not None
            reason = str(error) if built else f"torch {torch.__version__} is built without XPU"
        raise BackendUnavailableError("; ".join([reason, *ipex.status()]))

    def _detect_capability(self, capability: str) -> bool:
        if capability in ("fp16", "fp64"):  # Arc A-series cards have no fp64
            return bool(getattr(self.module.get_device_properties(), f"has_{capability}"))
        return super()._detect_capability(capability)

    def get_device_properties(
        self, device_index: Device = None, *, device: Device = None
    ) -> DeviceProperties:
        properties = super().get_device_properties(device_index, device=device)
        for field, own_name in _PROPERTY_NAMES.items():
            if hasattr(properties, own_name):
                setattr(properties, field, getattr(properties, own_name))
        return properties

    def capture_to_graph(
        self, graph: GraphLike, pool: Hashable = None, stream: StreamLike | None = None
    ) -> AbstractContextManager[None]:
        from opdeck.backends._common.graph_capture import capturing  # detection does not need it

        return capturing(self, graph, pool, stream)

    def range_push(self, msg: str, domain: str | None = None, category: object = None) -> None:
        if torch.profiler.itt.is_available():  # for VTune
            torch.profiler.itt.range_push(f"{domain}::{msg}" if domain else msg)
        super().range_push(msg, domain, category)

    def range_pop(self, domain: str | None = None) -> None:
        super().range_pop(domain)
        if torch.profiler.itt.is_available():
            torch.profiler.itt.range_pop()

    def fingerprint(self) -> str:
        driver = self.module.get_device_properties().driver_version
        return f"{super().fingerprint()}, driver {driver}"


def _check_usable() -> None:
    if not torch.xpu.is_available():
        raise BackendUnavailableError("a GPU is present, but its runtime cannot use it")
    torch.xpu.init()
