"""The abstract accelerator: a small core, and every other member derived from it."""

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
    """One kind of device, under the member names of DeepSpeed's accelerator and of `torch.cuda`.

    A member with one of `torch.cuda`'s names takes its device as `device_index` or as `device`, and
    None means the current one. An override needs only `device_index`, and gets an integer or None.
    Most backends subclass `TorchAccelerator`, which fills in the abstract members from torch.
    """

    interface_version: int = INTERFACE_VERSION
    """The version of this interface that a plugin was written for."""
    priority: int | None = 50
    """Detection takes the highest whose probe succeeds. None: only when asked for by name."""
    technologies: tuple[str | op_builder.Technology, ...] = ("reference",)
    """The kinds of kernel that the device takes, best first."""
    weight_packing: str | None = None
    """How it stores quantized weights: "tiles", "planes" or "rows". None: as its kernels read."""
    kernels: Mapping[str, Mapping[str, Callable[..., Any]]] = {}
    """The backend's own kernels, which are tried first: {op: {operator: function}}."""
    traits: DeviceTraits = UNDECLARED_TRAITS
    """What opdeck cannot find out about the device by trying."""
    visibility_variables: tuple[str, ...] = ()
    env_prefixes: tuple[str, ...] = ()
    compile_backend: str | Callable[..., Any] = "inductor"

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        complete_overrides(cls, Accelerator)
        # Traits describe a device, so a backend of another device does not inherit them.
        author = next(base for base in cls.__mro__ if "traits" in vars(base))
        if getattr(author, "device_type", None) not in (None, getattr(cls, "device_type", None)):
            cls.traits = UNDECLARED_TRAITS

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    # Selection and capabilities

    @classmethod
    @abstractmethod
    def probe(cls) -> str:
        """Say what was found, or raise with why the backend cannot run. Makes no device context."""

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
        """Emulated bf16 is slower than fp32, so it counts only when asked for."""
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
        """Open a range that torch.profiler shows as `msg`, or as `domain::msg`."""
        ranges.push(f"{domain}::{msg}" if domain else msg)

    def range_pop(self, domain: str | None = None) -> None:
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
    def communication_backend_name(self) -> str: ...

    def join_process_group(self, backend: str, local_rank: int | None, **options: Any) -> None:
        """Start `torch.distributed`. `options` are those of `init_process_group`."""
        self.select_rank_device(local_rank)
        torch.distributed.init_process_group(backend, **options)

    def select_rank_device(self, local_rank: int | None) -> None:
        """Make the device of this host's rank `local_rank` current."""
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
        devices = ",".join(map(str, local_accelerator_ids))
        current_env.update(dict.fromkeys(self.visible_devices_envs(), devices))

    def get_compile_backend(self) -> str | Callable[..., Any]:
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
        """The device model and driver. A kernel is checked again when this changes."""
        return f"{self.device_model()}, torch {torch.__version__}"

    def create_op_builder(self, class_name: str) -> op_builder.OpBuilder:
        return op_builder.create_op_builder(class_name, self.op_target())

    def get_op_builder(self, class_name: str) -> type[op_builder.OpBuilder]:
        return op_builder.get_op_builder(class_name)

    def op_builder_dir(self) -> str:
        return "opdeck.ops"

    def build_extension(self) -> type[Any]:
        from torch.utils.cpp_extension import BuildExtension  # slow to import

        return BuildExtension
