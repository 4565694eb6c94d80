"""The abstract accelerator: a small core, and every other member derived from it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any, cast

import torch

from opdeck import op_builder
from opdeck._utils.devices import DeviceTraits
from opdeck._utils.text_table import format_table

from . import ranges
from .errors import UnsupportedError
from .protocols import GraphLike, StreamLike

INTERFACE_VERSION = 1

CAPABILITIES = (
    "bf16",
    "collectives",
    "concurrent_streams",
    "empty_cache",
    "fp16",
    "fp64",
    "graph_pools",
    "graphs",
    "memory_stats",
    "peak_memory",
    "pinned_memory",
    "triton",
)

TensorType = Callable[..., torch.Tensor]


def _abstract_tensor_type() -> TensorType:
    """An abstract property. Its value is a constructor like `torch.cuda.FloatTensor`."""
    return property(abstractmethod(lambda self: None))  # type: ignore[return-value]


class Accelerator(ABC):
    """One kind of device, under the member names of DeepSpeed's accelerator.

    A `device_index` of None means the current device. Most backends subclass `TorchAccelerator`,
    which fills in the abstract members from `torch.<device_type>`.
    """

    name: str
    """What DS_ACCELERATOR calls this backend."""
    device_type: str
    """The `torch.device` type of its tensors."""
    interface_version: int = INTERFACE_VERSION
    """The version of this interface that a plugin was written for."""
    priority: int | None = 50
    """Detection takes the highest whose probe succeeds. None: only when asked for by name."""
    technologies: tuple[str, ...] = ("reference",)
    """The kinds of kernel that the device takes, best first."""
    weight_packing: str | None = None
    """How it stores quantized weights: "tiles", "planes" or "rows". None: as its kernels read."""
    kernels: Mapping[str, Mapping[str, Callable[..., Any]]] = {}
    """The backend's own kernels, which are tried first: {op: {operator: function}}."""
    traits: DeviceTraits = DeviceTraits()
    """How it differs from an eager device with strided memory."""
    visibility_variables: tuple[str, ...] = ()
    env_prefixes: tuple[str, ...] = ()
    compile_backend: str | Callable[..., Any] = "inductor"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    # Selection and capabilities

    @classmethod
    @abstractmethod
    def probe(cls) -> str:
        """Say what was found, or raise with why the backend cannot run. Makes no device context."""

    @abstractmethod
    def has_capability(self, capability: str) -> bool:
        """A backend's answer for one of `CAPABILITIES`. Callers ask `supports()`."""

    def supports(self, capability: str) -> bool:
        if capability not in CAPABILITIES:
            raise ValueError(f"unknown capability {capability!r}: use {', '.join(CAPABILITIES)}")
        return bool(self.has_capability(capability))

    def require(self, capability: str) -> None:
        """Raise `UnsupportedError` unless the device has `capability`."""
        if not self.supports(capability):
            raise UnsupportedError(
                f"the {self.name} backend does not support {capability}: "
                f"ask supports({capability!r}) first"
            )

    def is_available(self) -> bool:
        return self.device_count() > 0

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

    # Devices

    @abstractmethod
    def device_count(self) -> int: ...

    @abstractmethod
    def current_device(self) -> int: ...

    @abstractmethod
    def set_device(self, device_index: int) -> None: ...

    @abstractmethod
    def synchronize(self, device_index: int | None = None) -> None: ...

    def device(self, device_index: int | None = None) -> torch.device:
        if device_index is None:
            return torch.device(self.device_type)
        return torch.device(self.device_type, self._index(device_index))

    def device_name(self, device_index: int | None = None) -> str:
        return str(self.device(device_index))

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def device_model(self, device_index: int | None = None) -> str:
        """The hardware's own name, such as "NVIDIA H100"."""
        return self.name

    def get_device_properties(self, device_index: int | None = None) -> Any:
        """At least `name` and `total_memory`, and whatever else the vendor reports."""
        major, minor = self.get_device_capability(device_index)
        name, size = self.device_model(device_index), self.total_memory(device_index)
        return SimpleNamespace(name=name, total_memory=size, major=major, minor=minor)

    def get_device_capability(self, device_index: int | None = None) -> tuple[int, int]:
        """CUDA's compute capability. Elsewhere (0, 0), which passes no test for a GPU's feature."""
        return 0, 0

    @contextmanager
    def use_device(self, device_index: int) -> Iterator[None]:
        """Make a device current inside a `with` block."""
        previous = self.current_device()
        self.set_device(device_index)
        try:
            yield
        finally:
            self.set_device(previous)

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self.device_type

    def lazy_call(self, callback: Callable[[], object]) -> None:
        """Run `callback` once the device is initialised, or now if it is."""
        callback()

    def _index(self, device: int | str | torch.device | None) -> int:
        """The index that `device` means. Like torch, take a device or its name as well."""
        if isinstance(device, (str, torch.device)):
            device = torch.device(device)
            if device.type != self.device_type:
                raise ValueError(f"expected a {self.device_type} device, not {device}")
            device = device.index
        if device is None:
            return self.current_device()
        if not isinstance(device, int) or device < 0:
            raise ValueError(f"a device index is an integer from 0 up, not {device!r}")
        return device

    # Random numbers

    @abstractmethod
    def default_generator(self, device_index: int | None = None) -> torch.Generator: ...

    def random(self) -> ModuleType:
        return torch.random

    def get_rng_state(self, device_index: int | None = None) -> torch.Tensor:
        return self.default_generator(device_index).get_state()

    def set_rng_state(self, new_state: torch.Tensor, device_index: int | None = None) -> None:
        self.default_generator(device_index).set_state(new_state)

    def get_rng_state_all(self) -> list[torch.Tensor]:
        return [self.get_rng_state(index) for index in self._generator_indices()]

    def set_rng_state_all(self, new_states: Iterable[torch.Tensor]) -> None:
        states, indices = list(new_states), self._generator_indices()
        if len(states) > len(indices):
            raise ValueError(f"there are {len(states)} states for {len(indices)} generators")
        for index, state in zip(indices, states, strict=False):
            self.set_rng_state(state, index)

    def _generator_indices(self) -> range:
        """A device that takes no index is the process's only one, whatever the count."""
        return range(1 if self.device(0).index is None else self.device_count())

    def manual_seed(self, seed: int) -> None:
        self.default_generator().manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        for index in range(self.device_count()):
            self.default_generator(index).manual_seed(seed)

    def initial_seed(self) -> int:
        return self.default_generator().initial_seed()

    # Streams and events

    @property
    @abstractmethod
    def Stream(self) -> type[Any]: ...

    @property
    @abstractmethod
    def Event(self) -> type[Any]: ...

    @abstractmethod
    def stream(self, stream: StreamLike | None) -> AbstractContextManager[Any]:
        """Make `stream` current inside a `with` block. None leaves the current one."""

    def set_stream(self, stream: StreamLike | None) -> None:
        """Make `stream` this thread's current one. None leaves the current one."""
        raise UnsupportedError(f"the {self.name} backend cannot do this: use stream() in a `with`")

    @abstractmethod
    def current_stream(self, device_index: int | None = None) -> Any: ...

    @abstractmethod
    def default_stream(self, device_index: int | None = None) -> Any: ...

    def record_stream(self, tensor: torch.Tensor, stream: StreamLike) -> None:
        """Keep `tensor`'s memory from being reused until `stream` has finished with it."""
        if self.supports("concurrent_streams"):  # one queue is in order by itself
            tensor.record_stream(cast(torch.Stream, stream))

    def mark_step(self) -> None:
        """Launch the work that a lazy device has gathered. An eager one has none."""
        return

    # Memory

    @abstractmethod
    def memory_stats(self, device_index: int | None = None) -> dict[str, Any]:
        """At least `{allocated,reserved}_bytes.all.current`, and `.peak` with "peak_memory"."""

    @abstractmethod
    def reset_peak_memory_stats(self, device_index: int | None = None) -> None: ...

    @abstractmethod
    def total_memory(self, device_index: int | None = None) -> int: ...

    @abstractmethod
    def empty_cache(self) -> None: ...

    def available_memory(self, device_index: int | None = None) -> int:
        return max(0, self.total_memory(device_index) - self.memory_reserved(device_index))

    def memory_allocated(self, device_index: int | None = None) -> int:
        return self._memory("allocated_bytes.all.current", device_index)

    def memory_reserved(self, device_index: int | None = None) -> int:
        return self._memory("reserved_bytes.all.current", device_index)

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        self.require("peak_memory")
        return self._memory("allocated_bytes.all.peak", device_index)

    def max_memory_reserved(self, device_index: int | None = None) -> int:
        self.require("peak_memory")
        return self._memory("reserved_bytes.all.peak", device_index)

    def memory_cached(self, device_index: int | None = None) -> int:
        return self.memory_reserved(device_index)

    def max_memory_cached(self, device_index: int | None = None) -> int:
        return self.max_memory_reserved(device_index)

    def reset_max_memory_allocated(self, device_index: int | None = None) -> None:
        self.reset_peak_memory_stats(device_index)

    def reset_max_memory_cached(self, device_index: int | None = None) -> None:
        self.reset_peak_memory_stats(device_index)

    def memory_summary(self, device_index: int | None = None, abbreviated: bool = False) -> str:
        """A table of the figures that the device has, for people to read."""
        stats = self.memory_stats(device_index) if self.supports("memory_stats") else {}
        sizes = {
            f"{kind}, {moment}": stats[key]
            for kind in ("allocated", "reserved")
            for moment in ("current", "peak")
            if (key := f"{kind}_bytes.all.{moment}") in stats
        }
        sizes["total"] = self.total_memory(device_index)
        rows = [(name, f"{size / 2**20:,.1f} MiB") for name, size in sizes.items()]
        return format_table((self.device_name(self._index(device_index)), "memory"), rows)

    def _memory(self, key: str, device_index: int | None) -> int:
        stats = self.memory_stats(device_index)
        return int(stats[key]) if stats else 0  # torch's are empty until the device is first used

    def pin_memory(
        self, tensor: torch.Tensor, make_copy: bool = True, match_shape: bool = True
    ) -> torch.Tensor:
        """A host buffer for fast copies, page-locked where the device has "pinned_memory".

        With `make_copy=False` its contents are undefined; with `match_shape=False` it is flat.
        """
        if tensor.device.type != "cpu":
            raise ValueError(f"only a CPU tensor can be pinned, and this one is on {tensor.device}")
        buffer = self._empty_pinned(tensor.shape, tensor.dtype)
        if make_copy:
            buffer.copy_(tensor)
        return buffer if match_shape else buffer.view(-1)

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return self.supports("pinned_memory") and tensor.is_pinned()

    def _empty_pinned(self, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        pin = self.supports("pinned_memory")
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pin)

    # Data types

    def is_fp16_supported(self) -> bool:
        return self.supports("fp16")

    def is_bf16_supported(self) -> bool:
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

    # Graphs: a backend with "graphs" overrides create_graph and capture_to_graph

    def is_graph_capture_supported(self) -> bool:
        return self.supports("graphs")

    def is_current_stream_capturing(self) -> bool:
        return False

    def create_graph(self) -> Any:
        self.require("graphs")
        raise NotImplementedError(f"{type(self).__name__} must define create_graph()")

    def capture_to_graph(
        self, graph: GraphLike, pool: Hashable = None, stream: StreamLike | None = None
    ) -> AbstractContextManager[Any]:
        """Record the work of a `with` block in `graph`, to take effect at each replay."""
        self.require("graphs")
        raise NotImplementedError(f"{type(self).__name__} must define capture_to_graph()")

    def replay_graph(self, graph: GraphLike) -> None:
        self.require("graphs")
        graph.replay()

    # Profiler ranges

    def range_push(self, msg: str, domain: str | None = None, category: object = None) -> None:
        """Open a range that torch.profiler shows as `msg`, or as `domain::msg`."""
        ranges.push(f"{domain}::{msg}" if domain else msg)

    def range_pop(self, domain: str | None = None) -> None:
        ranges.pop()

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
            traits=self.traits,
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
