"""TPUs and the other devices of PyTorch/XLA, which gathers work and compiles it at `mark_step`."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping
from functools import cached_property
from types import ModuleType
from typing import Any

import torch
from torch.types import Device

from opdeck._utils.imports import installed_version, release_of
from opdeck.accelerator import (
    Accelerator,
    BackendUnavailableError,
    DeviceTraits,
    TorchAccelerator,
    UnsupportedError,
)
from opdeck.accelerator.selection import accelerator_for
from opdeck.backends._common.memory_stats import stats_without_cache

from . import hardware
from .random import Generator

__all__ = ["XLAAccelerator"]


class XLAAccelerator(TorchAccelerator):
    """TPUs and the other devices of PyTorch/XLA. It needs a `torch_xla` of torch's own release.

    Detection chooses it if a TPU or a Neuron device is present, or if `PJRT_DEVICE` names a runtime
    other than "CPU". It reads only the environment and the PCI bus, and does not import
    `torch_xla`. On XLA's CPU runtime, the memory statistics are the process's, and there are no
    collectives between processes. XLA's process group takes no CPU tensors.

    Quantized weights stay packed, and XLA compiles their unpacking together with the matrix
    product. Quantizing on the device sends a few operators to the host, once.
    """

    name = "xla"
    device_type = "xla"
    priority: int | None = 35 if hardware.real_device() else None
    communication_backend = "xla"
    compile_backend: str | Callable[..., Any] = "openxla"
    env_prefixes: tuple[str, ...] = ("PJRT_", "XLA_", "TPU_", "LIBTPU_")
    capabilities: Mapping[str, bool] = {
        **dict.fromkeys(("bf16", "collectives", "memory_stats"), True),
        **dict.fromkeys(("concurrent_streams", "pinned_memory"), False),
        "peak_memory": False,  # memory_stats has a peak, which nothing resets
    }
    traits = DeviceTraits(compiles_steps=True, packages=("torch_xla",))

    def __init__(self) -> None:
        if not hardware.has_tpu():  # on a TPU the import queries a metadata server, so defer it
            self.device()

    @cached_property
    def module(self) -> ModuleType:
        return importlib.import_module("torch_xla")

    @cached_property
    def _host(self) -> Accelerator | None:
        """The CPU's backend if XLA runs on the CPU, where it has no memory statistics."""
        return None if hardware.real_device() else accelerator_for("cpu")

    @property
    def _model(self) -> ModuleType:
        return self.module.core.xla_model

    @classmethod
    def probe(cls) -> str:
        if not importlib.util.find_spec("torch_xla"):
            raise BackendUnavailableError("torch_xla is not installed")
        version = installed_version("torch_xla") or torch.__version__
        if release_of(version) != release_of(torch.__version__):
            raise BackendUnavailableError(f"torch_xla {version} is not for {torch.__version__}")
        return f"torch_xla {version} on {hardware.real_device() or 'the CPU'}"

    def is_available(self) -> bool:
        return True  # counting would start the runtime, after which torch_xla.launch refuses

    def _detect_capability(self, capability: str) -> bool:
        if capability in ("fp16", "fp64"):  # a TPU emulates them
            return bool(self._host)
        return super()._detect_capability(capability)

    def device(self, device_index: Device = None, *, device: Device = None) -> torch.device:
        assert self.module  # its import gives torch the device's kernels
        return super().device(device_index, device=device)

    def current_device(self) -> int:
        return int(self.module.device().index)

    def set_device(self, device_index: Device = None, *, device: Device = None) -> None:
        self.module.device(self._visible(device_index, device))

    def device_model(self, device_index: int | None = None) -> str:
        return f"XLA {self._model.xla_device_kind(self.device(self._index(device_index)))}"

    def mark_step(self) -> None:
        self.module.sync()

    def synchronize(self, device_index: Device = None, *, device: Device = None) -> None:
        with self.use_device(self._index(device_index, device)):
            self.module.sync()
            self._model.wait_device_ops()

    def default_generator(self, device_index: int | None = None) -> Any:
        return Generator(self._model, self.device_name(self._index(device_index)))

    def manual_seed(self, seed: int) -> None:
        self.default_generator().manual_seed(seed)

    def memory_stats(self, device_index: Device = None, *, device: Device = None) -> dict[str, Any]:
        index = self._index(device_index, device)
        if self._host:
            return self._host.memory_stats()
        found = self._model.get_memory_info(self.device(index))
        return {**found, **stats_without_cache(found["bytes_used"], found["peak_bytes_used"])}

    def total_memory(self, device_index: int | None = None) -> int:
        if self._host:
            return self._host.total_memory()
        return int(self.memory_stats(device_index)["bytes_limit"])

    def available_memory(self, device_index: int | None = None) -> int:
        if self._host:
            return self._host.available_memory()
        return super().available_memory(device_index)

    def communication_backend_name(self) -> str:
        importlib.import_module("torch_xla.distributed.xla_backend")  # registers it with torch
        return super().communication_backend_name()

    def join_process_group(self, backend: str, local_rank: int | None, **options: Any) -> None:
        """The runtime numbers the ranks itself, and cannot be combined with gloo."""
        if not backend.endswith("xla"):
            return torch.distributed.init_process_group(backend, **options)
        if options["world_size"] > 1 and self._host:
            raise UnsupportedError("XLA's CPU runtime has no collectives between processes")
        if options["world_size"] > 1 or self.module.runtime.world_size() > 1:
            options = {"init_method": "xla://", "timeout": options.get("timeout")}
        return torch.distributed.init_process_group("xla", **options)
