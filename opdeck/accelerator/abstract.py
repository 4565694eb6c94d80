"""The abstract accelerator: a small core, and every other member derived from it.

The members are grouped by subject in `members/`.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch

from opdeck import op_builder
from opdeck._utils.devices import UNDECLARED_TRAITS, DeviceTraits

from . import ranges
from .members.memory import MemoryMembers
from .members.random import RandomMembers
from .members.streams import StreamMembers
from .overrides import complete_overrides

INTERFACE_VERSION = 1

TensorType = Callable[..., torch.Tensor]


def _abstract_tensor_type() -> TensorType:
    """An abstract property. Its value is a constructor like `torch.cuda.FloatTensor`."""
    return property(abstractmethod(lambda self: None))  # type: ignore[return-value]


class Accelerator(MemoryMembers, RandomMembers, StreamMembers):
    """One kind of device, with the member names of `torch.cuda` and of DeepSpeed's accelerator.

    Get the process's instance from `get_accelerator()`. A member that `torch.cuda` also has takes
    its device by position, as `device=`, or as DeepSpeed's `device_index=`. The device can be an
    index, a string or a `torch.device`; None and -1 mean the current one. Sizes are in bytes.

    Most backends subclass `TorchAccelerator`, which implements the abstract members. An override
    needs only a `device_index=None` parameter, and receives an integer or None: opdeck adds the
    `device` keyword and converts strings. An override that declares `*, device=None` itself, as a
    type checker wants, receives both arguments unconverted. Static methods, and your own `Stream`
    and `Event` classes, are not wrapped and must accept torch's keywords themselves.

    Attributes:
        name: What `DS_ACCELERATOR` and the entry point call the backend.
        device_type: The `torch.device` type of its tensors.
        interface_version: The version of this interface that the backend was written for. Set it
            in a plugin: opdeck refuses any version but its own `INTERFACE_VERSION`.
        priority: Detection chooses the available backend with the highest priority. The default is
            50, and opdeck's own are cuda 40, xla 35, hpu 30, xpu 25, mps 20, a PrivateUse1 device
            10 and cpu 0. With None, the backend is used only when it is asked for by name.
        technologies: The kinds of kernel that the device runs, best first: "cpp", "cuda",
            "triton", a `Technology` of your own, and "reference".
        kernels: The backend's own kernels, as `{op: {operator: function}}`. They are tried before
            the technologies. A misspelt name raises when the first kernel is loaded. An op name
            that resembles no installed op is ignored, so you can serve optional ops.
        weight_packing: The layout that a quantized weight takes on the device: "tiles", "planes"
            or "rows". By default it is "tiles" with "cpp" or your own `linear` kernel, "planes"
            with "triton", and "rows" where no kernel multiplies either. If that kernel lacks the
            compact operators, a compact weight is widened to int4 or int8 in this layout, as
            `opdeck/quantization/packings/fallbacks.py` describes.
        traits: The `DeviceTraits`. By default they are those of the parent class, or of opdeck's
            own backend, for the same `device_type`, and otherwise `DeviceTraits()`.
        visibility_variables: The environment variables that restrict a process to some devices.
        env_prefixes: Prefixes of the environment variables that a launcher sends to other nodes.
        compile_backend: The backend for `torch.compile` on this device.
    """

    interface_version: int = INTERFACE_VERSION
    priority: int | None = 50
    technologies: tuple[str | op_builder.Technology, ...] = ("reference",)
    weight_packing: str | None = None
    kernels: Mapping[str, Mapping[str, Callable[..., Any]]] = {}
    traits: DeviceTraits = UNDECLARED_TRAITS
    visibility_variables: tuple[str, ...] = ()
    env_prefixes: tuple[str, ...] = ()
    compile_backend: str | Callable[..., Any] = "inductor"

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        complete_overrides(cls, Accelerator)
        # Traits describe a device, so a backend of another device does not inherit them.
        declarer = next(base for base in cls.__mro__ if "traits" in vars(base))
        declared_for = getattr(declarer, "device_type", None)
        if declared_for not in (None, getattr(cls, "device_type", None)):
            cls.traits = UNDECLARED_TRAITS

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    # Selection and capabilities

    @classmethod
    @abstractmethod
    def probe(cls) -> str:
        """Check that the backend can run here, and return one line for `opdeck report`.

        Detection calls this, so it must be quick and create no device context.

        Raises:
            BackendUnavailableError: With the reason why the backend cannot run.
        """

    def is_synchronized_device(self) -> bool:
        """Whether an op has finished when its call returns."""
        return self.device_type == "cpu"

    def use_host_timers(self) -> bool:
        return self.is_synchronized_device()

    def resolves_data_dependency(self) -> bool:
        """Whether work on different streams is ordered without waits."""
        return not self.supports("concurrent_streams")

    def handles_memory_backpressure(self) -> bool:
        return self.is_synchronized_device()

    def is_triton_supported(self) -> bool:
        return self.supports("triton")

    # Data types

    def is_fp16_supported(self) -> bool:
        return self.supports("fp16")

    def is_bf16_supported(self, including_emulation: bool = False) -> bool:
        """Whether the device computes in bf16.

        Unlike in torch, emulation (as on a T4) counts only when asked for: it is slower than fp32.
        """
        return self.supports("bf16")

    def is_fp64_supported(self) -> bool:
        return self.supports("fp64")

    def supported_dtypes(self) -> list[torch.dtype]:
        """The floating-point types to train in."""
        halves = {"fp16": torch.float16, "bf16": torch.bfloat16}
        return [torch.float32, *(dtype for name, dtype in halves.items() if self.supports(name))]

    BFloat16Tensor = _abstract_tensor_type()
    ByteTensor = _abstract_tensor_type()
    DoubleTensor = _abstract_tensor_type()
    FloatTensor = _abstract_tensor_type()
    HalfTensor = _abstract_tensor_type()
    IntTensor = _abstract_tensor_type()
    LongTensor = _abstract_tensor_type()

    # Profiler ranges

    def range_push(self, msg: str, domain: str | None = None, category: object = None) -> None:
        """Open a profiler range named `msg`, or `domain::msg`.

        torch.profiler shows it, and so do NVTX on CUDA and ITT on XPU. `category` is ignored.
        """
        ranges.push(f"{domain}::{msg}" if domain else msg)

    def range_pop(self, domain: str | None = None) -> None:
        """Close the range that this thread opened last."""
        ranges.pop()

    @contextmanager
    def profiler_range(self, msg: str) -> Iterator[None]:
        """A range around a `with` block, or around each call of a decorated function."""
        self.range_push(msg)
        try:
            yield
        finally:
            self.range_pop()

    # Launching and compiling

    @abstractmethod
    def communication_backend_name(self) -> str:
        """The `torch.distributed` backend for the device, such as "nccl" or "gloo"."""

    def join_process_group(self, backend: str, local_rank: int | None, **options: Any) -> None:
        """Select the rank's device and call `init_process_group(backend, **options)`.

        `init_distributed()` calls this. Override it if your runtime has its own rendezvous.
        """
        self.select_rank_device(local_rank)
        torch.distributed.init_process_group(backend, **options)

    def select_rank_device(self, local_rank: int | None) -> None:
        """Make the device of this node's rank `local_rank` current. None changes nothing.

        Override this if ranks do not map to devices one to one.
        """
        if local_rank is not None:
            # A launcher may show each rank one device only, and that one is then number 0.
            self.set_device(local_rank if self.device_count() > 1 else 0)

    def export_envs(self) -> list[str]:
        """Prefixes of the variables that a launcher passes on to other nodes."""
        return [*self.env_prefixes, "DS_ACCELERATOR", "OPDECK_"]

    def visible_devices_envs(self) -> list[str]:
        return list(self.visibility_variables)

    def set_visible_devices_envs(
        self, current_env: MutableMapping[str, str], local_accelerator_ids: Iterable[int | str]
    ) -> None:
        """Set the variables in `current_env` that restrict a new process to these devices."""
        devices = ",".join(map(str, local_accelerator_ids))
        current_env.update(dict.fromkeys(self.visible_devices_envs(), devices))

    def get_compile_backend(self) -> str | Callable[..., Any]:
        """The `backend` argument for `torch.compile` on this device."""
        return self.compile_backend

    def set_compile_backend(self, backend: str | Callable[..., Any]) -> None:
        known = torch.compiler.list_backends(exclude_tags=())
        if not callable(backend) and backend not in known:
            raise ValueError(f"unknown compile backend {backend!r}: use {', '.join(known)}")
        self.compile_backend = backend

    # Ops

    def op_target(self) -> op_builder.Target:
        """What the op registry needs to know of this device."""
        return op_builder.Target(
            name=self.name,
            device_type=self.device_type,
            technologies=tuple(self.technologies),
            kernels=self.kernels,
            fingerprint=self.fingerprint,
            is_capturing=self.is_current_stream_capturing,
            weight_packing=self.weight_packing,
        )

    def fingerprint(self) -> str:
        """Identifies the device model and driver. Kernels are checked again when it changes."""
        return f"{self.device_model()}, torch {torch.__version__}"

    def create_op_builder(self, class_name: str) -> op_builder.OpBuilder:
        """The builder of an op for this device. Its `load()` returns the op's functions.

        Args:
            class_name: The op's name or its builder's, such as "norm" or "NormBuilder".
        """
        return op_builder.create_op_builder(class_name, self.op_target())

    def get_op_builder(self, class_name: str) -> type[op_builder.OpBuilder]:
        """The class of the builder that `create_op_builder(class_name)` returns."""
        return op_builder.get_op_builder(class_name)

    def op_builder_dir(self) -> str:
        return "opdeck.ops"

    def build_extension(self) -> type[Any]:
        from torch.utils.cpp_extension import BuildExtension  # slow to import

        return BuildExtension
