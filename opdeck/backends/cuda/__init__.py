"""NVIDIA GPUs, and AMD's under ROCm, which torch also calls "cuda"."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch.types import Device

from opdeck import op_builder
from opdeck.accelerator import BackendUnavailableError, DeviceTraits, TorchAccelerator
from opdeck.accelerator.protocols import GraphLike, StreamLike
from opdeck.backends._common.gpu_check import check_gpu

__all__ = ["CUDAAccelerator"]

_DRIVER_VERSIONS = (Path("/sys/module/nvidia/version"), Path("/sys/module/amdgpu/version"))


class CUDAAccelerator(TorchAccelerator):
    """NVIDIA GPUs, and AMD GPUs under ROCm.

    The backend is unavailable if the driver fails or torch has no code for the current card. PTX
    for an older card counts as code, and so do ROCm's generic targets and the version in
    `HSA_OVERRIDE_GFX_VERSION`. `set_device()` refuses any other card that torch has no code for.
    """

    name = "cuda"
    device_type = "cuda"
    priority: int | None = 40
    communication_backend = "gloo" if sys.platform == "win32" else "nccl"  # RCCL's name too
    technologies: tuple[str | op_builder.Technology, ...] = ("cuda", "triton", "reference")
    visibility_variables: tuple[str, ...] = ("CUDA_VISIBLE_DEVICES",)
    env_prefixes: tuple[str, ...] = ("NCCL_", "TORCH_NCCL_")
    capabilities: Mapping[str, bool] = {"fp16": True, "fp64": True, "pinned_memory": True}
    traits = DeviceTraits(eager=True, has_fake_tensors=True, known_to_libraries=True)
    _usable: frozenset[int] = frozenset()  # the devices that torch was found to have code for

    def __init__(self) -> None:
        if torch.version.hip:
            self.technologies = ("triton", "reference")
            # Not ROCR_VISIBLE_DEVICES: HIP's numbers count within that list, so both would
            # apply the mask twice.
            self.visibility_variables = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
            self.env_prefixes += ("RCCL_", "HSA_")

    @classmethod
    def probe(cls) -> str:
        try:
            found = f"{super().probe()}, {_runtime()}"
            check_gpu(torch.cuda, _check_usable)
            return found
        except BackendUnavailableError:
            if torch.backends.cuda.is_built():
                raise
        raise BackendUnavailableError(f"torch {torch.__version__} is built without CUDA or ROCm")

    def _detect_capability(self, capability: str) -> bool:
        if capability == "bf16":  # emulated bf16 is slower than fp32
            return bool(self.module.is_bf16_supported(including_emulation=False))
        if capability == "triton" and not torch.version.hip:
            has_triton = super()._detect_capability("triton")
            return has_triton and self.module.get_device_capability()[0] >= 8
        return super()._detect_capability(capability)

    def is_bf16_supported(self, including_emulation: bool = False) -> bool:
        if including_emulation:
            return bool(self.module.is_bf16_supported(including_emulation=True))
        return super().is_bf16_supported()

    def set_device(self, device_index: Device = None, *, device: Device = None) -> None:
        if (index := self._visible(device_index, device)) not in self._usable:
            from .architectures import missing_code

            if reason := missing_code(index):
                raise BackendUnavailableError(reason)
            self._usable |= {index}
        self.module.set_device(index)

    def get_device_capability(
        self, device_index: Device = None, *, device: Device = None
    ) -> tuple[int, int]:
        return self._on_device("get_device_capability", device_index, device)

    def memory_summary(
        self, device_index: Device = None, abbreviated: bool = False, *, device: Device = None
    ) -> str:
        return self.module.memory_summary(self._index(device_index, device), abbreviated)

    def capture_to_graph(
        self, graph: GraphLike, pool: Hashable = None, stream: StreamLike | None = None
    ) -> AbstractContextManager[None]:
        from opdeck.backends._common.graph_capture import capturing  # detection does not need it

        return capturing(self, graph, pool, stream, capture_error_mode="thread_local")

    def range_push(self, msg: str, domain: str | None = None, category: object = None) -> None:
        self.module.nvtx.range_push(f"{domain}::{msg}" if domain else msg)
        super().range_push(msg, domain, category)

    def range_pop(self, domain: str | None = None) -> None:
        super().range_pop(domain)
        self.module.nvtx.range_pop()

    def fingerprint(self) -> str:
        versions = [p.read_text(encoding="utf-8").strip() for p in _DRIVER_VERSIONS if p.exists()]
        drivers = [f"driver {version}" for version in versions]
        return ", ".join([super().fingerprint(), _runtime(), *drivers])


def _check_usable() -> None:
    """Only the current device counts: an unsupported integrated GPU is often present too."""
    from .architectures import missing_code  # a machine with no GPU does not get here

    if not torch.cuda.is_available():
        raise BackendUnavailableError(f"a GPU is present, but {_runtime()} cannot use it")
    if reason := missing_code(torch.cuda.current_device()):
        others = [f"cuda:{i}" for i in range(torch.cuda.device_count()) if not missing_code(i)]
        if others:
            variable = "HIP_VISIBLE_DEVICES" if torch.version.hip else "CUDA_VISIBLE_DEVICES"
            reason += f". It can run on {', '.join(others)}: hide the rest with {variable}"
        raise BackendUnavailableError(reason)


def _runtime() -> str:
    return f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
