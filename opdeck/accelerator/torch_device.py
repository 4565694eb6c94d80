"""The one implementation over `torch.<device>` that every backend shares."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any

import torch
from torch.types import Device

from .abstract import Accelerator, TensorType
from .errors import BackendUnavailableError, UnsupportedError
from .events import with_all_options
from .generic import counterpart
from .properties import DeviceProperties
from .protocols import GraphLike, StreamLike
from .tensor_type import DeviceTensorType


def _tensor_type(dtype: torch.dtype) -> TensorType:
    return property(lambda self: DeviceTensorType(dtype, self.device()))  # type: ignore[return-value]


class TorchAccelerator(Accelerator):
    """A device that torch knows, through `torch.<device_type>` and `torch.accelerator`.

    The first is shaped like `torch.cuda`, and the second supplies what it lacks. Capabilities are
    read off the two. A subclass sets `name` and `device_type`, and overrides what differs.
    """

    capabilities: Mapping[str, bool] = {}
    """Answers that are known beforehand, or that the module would give wrongly."""
    communication_backend: str | None = None
    """None: the one that torch.distributed has registered for the device."""

    @property
    def module(self) -> Any:
        """`torch.<device_type>`."""
        return getattr(torch, self.device_type)

    def _member(self, name: str) -> Any:
        """The module's own, or else its counterpart in `torch.accelerator`."""
        member = getattr(self.module, name, None) or counterpart(self.device_type, name)
        if member is None:
            raise UnsupportedError(
                f"the {self.name} backend cannot do this: torch.{self.device_type} has no {name}"
            )
        return member

    def _has(self, name: str) -> bool:
        return hasattr(self.module, name) or counterpart(self.device_type, name) is not None

    def _on_device(self, name: str, device_index: Device, device: Device, *args: object) -> Any:
        """Call a function whose last argument is a device. Not all of them take None."""
        if device_index is None and device is None:
            return self._member(name)(*args)
        return self._member(name)(*args, self._index(device_index, device))

    # Selection and capabilities

    @classmethod
    def probe(cls) -> str:
        module = getattr(torch, cls.device_type, None)
        if module is None:
            raise BackendUnavailableError(f"torch has no {cls.device_type} device module")
        count = module.device_count()  # is_available() may start the driver, which breaks fork
        if count < 1:
            raise BackendUnavailableError(f"torch.{cls.device_type} sees no device")
        return f"{count} device{'s' if count > 1 else ''}"

    def has_capability(self, capability: str) -> bool:
        if capability in self.capabilities:
            return self.capabilities[capability]
        # One at a time: some of these questions initialise the device.
        questions: dict[str, Callable[[], bool]] = {
            "bf16": self._has_bf16,
            "collectives": lambda: self._collectives() is not None,
            "concurrent_streams": lambda: all(
                map(self._has, ("Stream", "stream", "current_stream"))
            ),
            "empty_cache": lambda: self._has("empty_cache"),
            "fp16": lambda: self._computes_in(torch.float16),
            "fp64": lambda: self._computes_in(torch.float64),
            "graph_pools": lambda: self.supports("graphs") and self._has("graph_pool_handle"),
            "graphs": lambda: self._has(self._graph_class) and self._has("graph"),
            "memory_stats": lambda: self._has("memory_stats"),
            "peak_memory": lambda: (
                self._has("memory_stats") and self._has("reset_peak_memory_stats")
            ),
            "pinned_memory": lambda: _works(lambda: torch.empty(1, device="cpu", pin_memory=True)),
            "triton": lambda: "triton" in self.technologies and bool(find_spec("triton")),
        }
        return questions[capability]()

    def _has_bf16(self) -> bool:
        if self._has("is_bf16_supported"):
            return bool(self.module.is_bf16_supported())
        return self._computes_in(torch.bfloat16)

    def _computes_in(self, dtype: torch.dtype) -> bool:
        return _works(lambda: torch.ones(1, dtype=dtype, device=self.device()) + 1)

    # Devices

    def device_count(self) -> int:
        return int(self._member("device_count")())

    def current_device(self) -> int:
        return int(self._member("current_device")()) if self._has("current_device") else 0

    def set_device(self, device_index: Device = None, *, device: Device = None) -> None:
        index = self._visible(device_index, device)
        if self.device_count() > 1 or self._has("set_device"):
            self._member("set_device")(index)

    def _visible(self, device_index: Device, device: Device = None) -> int:
        index, count = self._index(device_index, device), self.device_count()
        if index >= count:
            raise ValueError(f"there is no {self.device_type}:{index}: {count} visible")
        return index

    def synchronize(self, device_index: Device = None, *, device: Device = None) -> None:
        self._on_device("synchronize", device_index, device)

    def device_model(self, device_index: int | None = None) -> str:
        if not self._has("get_device_name"):
            return self.name
        return str(self.module.get_device_name(self._index(device_index)))

    def get_device_properties(
        self, device_index: Device = None, *, device: Device = None
    ) -> DeviceProperties:
        index = self._index(device_index, device)
        if self._has("get_device_properties"):
            found = self.module.get_device_properties(index)
            if hasattr(found, "total_memory"):  # some vendors give a line of text
                return DeviceProperties.from_vendor(found, self.name)
        return super().get_device_properties(index)

    def is_initialized(self) -> bool:
        return not self._has("is_initialized") or bool(self.module.is_initialized())

    def lazy_call(self, callback: Callable[[], object]) -> None:
        getattr(self.module, "_lazy_call", super().lazy_call)(callback)

    # Random numbers

    def default_generator(self, device_index: int | None = None) -> torch.Generator:
        if self._has("init"):
            self.module.init()  # the generators do not exist before
        return self._member("default_generators")[self._index(device_index)]

    # The module's own functions come first: they seed without initialising the device.

    def get_rng_state(self, device_index: Device = None, *, device: Device = None) -> torch.Tensor:
        if not self._has("get_rng_state"):
            return super().get_rng_state(device_index, device=device)
        return self._on_device("get_rng_state", device_index, device)

    def set_rng_state(
        self, new_state: torch.Tensor, device_index: Device = None, *, device: Device = None
    ) -> None:
        if not self._has("set_rng_state"):
            return super().set_rng_state(new_state, device_index, device=device)
        return self._on_device("set_rng_state", device_index, device, new_state)

    def manual_seed(self, seed: int) -> None:
        getattr(self.module, "manual_seed", super().manual_seed)(seed)

    def manual_seed_all(self, seed: int) -> None:
        getattr(self.module, "manual_seed_all", super().manual_seed_all)(seed)

    # Streams and events

    @property
    def Stream(self) -> type[Any]:
        return self._member("Stream")

    @property
    def Event(self) -> type[Any]:
        return with_all_options(self._member("Event"))

    def stream(self, stream: StreamLike | None) -> AbstractContextManager[Any]:
        return self._member("stream")(stream)

    def set_stream(self, stream: StreamLike | None) -> None:
        if stream is not None:
            self._member("set_stream")(stream)

    def current_stream(self, device_index: Device = None, *, device: Device = None) -> Any:
        return self._on_device("current_stream", device_index, device)

    def default_stream(self, device_index: Device = None, *, device: Device = None) -> Any:
        if self._has("default_stream"):
            return self._on_device("default_stream", device_index, device)
        from concurrent.futures import ThreadPoolExecutor

        index = self._index(device_index, device)
        # The current stream is a thread's own, and a new thread starts on the default one.
        with ThreadPoolExecutor(1) as new_thread:
            return new_thread.submit(self.current_stream, index).result()

    # Memory

    def memory_stats(self, device_index: Device = None, *, device: Device = None) -> dict[str, Any]:
        return dict(self._on_device("memory_stats", device_index, device))

    def reset_peak_memory_stats(
        self, device_index: Device = None, *, device: Device = None
    ) -> None:
        self.require("peak_memory")
        self._member("reset_peak_memory_stats")(self._index(device_index, device))

    def total_memory(self, device_index: int | None = None) -> int:
        if not self._has("get_device_properties") and self._has("mem_get_info"):
            return int(self._on_device("mem_get_info", device_index, None)[1])
        return int(self._member("get_device_properties")(self._index(device_index)).total_memory)

    def available_memory(self, device_index: int | None = None) -> int:
        if not self._has("mem_get_info"):
            return super().available_memory(device_index)
        return int(self._on_device("mem_get_info", device_index, None)[0])

    def empty_cache(self) -> None:
        self._member("empty_cache")()

    # Graphs

    @property
    def _graph_class(self) -> str:
        return f"{self.device_type.upper()}Graph"

    def create_graph(self) -> Any:
        self.require("graphs")
        return self._member(self._graph_class)()

    def graph_pool_handle(self) -> Hashable:
        self.require("graph_pools")
        return self._member("graph_pool_handle")()

    def capture_to_graph(
        self, graph: GraphLike, pool: Hashable = None, stream: StreamLike | None = None
    ) -> AbstractContextManager[Any]:
        self.require("graphs")
        if pool is None:
            return self._member("graph")(graph, stream=stream)
        self.require("graph_pools")
        return self._member("graph")(graph, pool=pool, stream=stream)

    def is_current_stream_capturing(self) -> bool:
        ask = getattr(self.module, "is_current_stream_capturing", None)
        return ask is not None and bool(ask())

    # Collectives

    def communication_backend_name(self) -> str:
        name = self._collectives()
        if name is None:
            raise UnsupportedError(
                f"torch.distributed has no backend for {self.device_type} tensors: "
                "ask supports('collectives') first"
            )
        return name

    def _collectives(self) -> str | None:
        if not torch.distributed.is_available():
            return None
        registered = torch.distributed.Backend.default_device_backend_map
        return self.communication_backend or registered.get(self.device_type)

    # Tensor types

    BFloat16Tensor = _tensor_type(torch.bfloat16)
    ByteTensor = _tensor_type(torch.uint8)
    DoubleTensor = _tensor_type(torch.float64)
    FloatTensor = _tensor_type(torch.float32)
    HalfTensor = _tensor_type(torch.float16)
    IntTensor = _tensor_type(torch.int32)
    LongTensor = _tensor_type(torch.int64)


def _works(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except (RuntimeError, TypeError):
        return False
    return True
