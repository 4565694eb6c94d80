"""The implementation over `torch.<device>` that every backend shares.

The device's module comes first, since its objects have the vendor's members, such as `cuda_stream`.
`torch.accelerator` supplies what it lacks (`generic.py`), and `fallbacks/` supplies the rest.
"""

import inspect
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from functools import cache, cached_property
from importlib.util import find_spec
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.types import Device

from opdeck._utils.torch_internals import without_modes

from .abstract import Accelerator, TensorType
from .errors import BackendUnavailableError, UnsupportedError
from .events import with_all_options
from .generic import computes_in, counterpart, pins_memory
from .properties import DeviceProperties
from .protocols import GraphLike, StreamLike
from .tensor_type import DeviceTensorType

if TYPE_CHECKING:  # few programs need a fallback, so those that do import it
    from .fallbacks.streams import FallbackStreams

_NO_MODULE = SimpleNamespace()
_STREAM_MEMBERS = ("Stream", "stream", "current_stream")

_ALLOCATED, _ALLOCATED_PEAK = "allocated_bytes.all.current", "allocated_bytes.all.peak"
_RESERVED, _RESERVED_PEAK = "reserved_bytes.all.current", "reserved_bytes.all.peak"
_MEMORY_FUNCTIONS = {
    _ALLOCATED: "memory_allocated",
    _ALLOCATED_PEAK: "max_memory_allocated",
    _RESERVED: "memory_reserved",
    _RESERVED_PEAK: "max_memory_reserved",
}


def _tensor_type(dtype: torch.dtype) -> TensorType:
    return property(lambda self: DeviceTensorType(dtype, self.device()))  # type: ignore[return-value]


class TorchAccelerator(Accelerator):
    """The base class for a device on which torch can create tensors.

    A subclass sets `name` and `device_type`, and overrides what differs. Each member comes from
    `torch.<device_type>`, or else from `torch.accelerator`. Capabilities are detected on first use.
    What neither has falls back as follows:

    - Streams or events: all streams share one queue. An event waits for the whole device in
      `synchronize()` and `query()`, and also in `record()` if timing is enabled.
    - `device_count`: there is one device if torch can create a tensor there. Detection tries that,
      which may start the driver.
    - `synchronize`: it calls `mark_step()` and reads a new result.
    - `memory_stats`: they are gathered from `memory_allocated` and its siblings. Reserved memory
      defaults to the allocated memory, and its peak to the most seen at a reading or an
      `empty_cache()`. The total and available memory default to the host's.
    - `default_generators`: the module's seeding and state functions, or the CPU's generator if the
      device uses that. A state that cannot be reached raises `UnsupportedError`.

    Attributes:
        capabilities: Fixed answers for `supports()`, which replace detection. To keep a parent
            backend's answers, merge its mapping into yours.
        communication_backend: The `torch.distributed` backend. By default it is the one that is
            registered for the device type.
    """

    capabilities: Mapping[str, bool] = {}
    communication_backend: str | None = None

    @property
    def module(self) -> Any:
        """`torch.<device_type>`, or an empty namespace where there is none."""
        return getattr(torch, self.device_type, _NO_MODULE)

    def _member(self, name: str) -> Any:
        """The module's own, or else its counterpart in `torch.accelerator`."""
        member = getattr(self.module, name, None) or counterpart(self.device_type, name)
        if member is None:
            raise UnsupportedError(
                f"the {self.name} backend does not support this call: "
                f"torch.{self.device_type} has no {name}"
            )
        return member

    def _has(self, name: str) -> bool:
        return hasattr(self.module, name) or counterpart(self.device_type, name) is not None

    def _on_device(self, name: str, device_index: Device, device: Device, *args: object) -> Any:
        """Call a function whose last argument is a device. Not all of them take None."""
        if device_index is None and device is None:
            return self._member(name)(*args)
        function, index = self._member(name), self._index(device_index, device)
        if _takes(function, len(args) + 1):
            return function(*args, index)
        with self.use_device(index):  # it knows only the current device
            return function(*args)

    # Selection and capabilities

    @classmethod
    def probe(cls) -> str:
        # Not is_available(), which may start the driver, and that breaks fork.
        counter = getattr(getattr(torch, cls.device_type, None), "device_count", None)
        if counter is None:
            try:
                torch.empty(0, device=cls.device_type)
            except (RuntimeError, ImportError) as error:
                raise BackendUnavailableError(
                    f"torch counts no {cls.device_type} device, and cannot create a tensor on one"
                ) from error
        count = counter() if counter else 1
        if count < 1:
            raise BackendUnavailableError(f"torch.{cls.device_type} sees no device")
        return f"{count} device{'s' if count > 1 else ''}"

    def has_capability(self, capability: str) -> bool:
        if capability in self.capabilities:
            return self.capabilities[capability]
        return self._detect_capability(capability)

    def _detect_capability(self, capability: str) -> bool:
        """opdeck's backends override this, so that a subclass's `capabilities` come first."""
        # One at a time: some of these questions initialise the device.
        questions: dict[str, Callable[[], bool]] = {
            "bf16": self._has_bf16,
            "collectives": lambda: self._collectives() is not None,
            "concurrent_streams": lambda: self._has_streams,
            "empty_cache": lambda: self._has("empty_cache"),
            "fp16": lambda: self._computes_in(torch.float16),
            "fp64": lambda: self._computes_in(torch.float64),
            "graph_pools": lambda: self.supports("graphs") and self._has("graph_pool_handle"),
            "graphs": lambda: self._has(self._graph_class) and self._has("graph"),
            "memory_stats": lambda: self._has_memory_stat(_ALLOCATED),
            "peak_memory": lambda: (
                self._has("reset_peak_memory_stats") and self._has_memory_stat(_ALLOCATED_PEAK)
            ),
            "pinned_memory": lambda: pins_memory(self.device_type),
            "triton": lambda: "triton" in self.technologies and bool(find_spec("triton")),
        }
        return questions[capability]()

    def _has_bf16(self) -> bool:
        if self._has("is_bf16_supported"):
            return bool(self.module.is_bf16_supported())
        return self._computes_in(torch.bfloat16)

    def _computes_in(self, dtype: torch.dtype) -> bool:
        return computes_in(self.device(self.current_device()), dtype)  # cards may differ

    # Devices

    def device_count(self) -> int:
        return int(self._member("device_count")()) if self._has("device_count") else 1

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
        if self._has("synchronize"):
            self._on_device("synchronize", device_index, device)
            return
        index = self._index(device_index, device)
        if self.supports("concurrent_streams"):
            self._member("synchronize")  # raises, since no one stream can wait for the rest
        # On one queue, reading a new result waits for all the work before it.
        self.mark_step()
        with without_modes():
            torch.zeros(1, device=self.device(index)).add(1).cpu()

    def device_model(self, device_index: int | None = None) -> str:
        if not self._has("get_device_name"):
            return self.name
        return str(self._on_device("get_device_name", self._index(device_index), None))

    def get_device_properties(
        self, device_index: Device = None, *, device: Device = None
    ) -> DeviceProperties:
        index = self._index(device_index, device)
        if (found := self._vendor_properties(index)) is not None:
            return DeviceProperties.from_vendor(found, self.name)
        return super().get_device_properties(index)

    def _vendor_properties(self, index: int) -> Any:
        if not self._has("get_device_properties"):
            return None
        found = self._on_device("get_device_properties", index, None)
        return found if hasattr(found, "total_memory") else None  # some give a line of text

    def is_initialized(self) -> bool:
        return not self._has("is_initialized") or bool(self.module.is_initialized())

    def lazy_call(self, callback: Callable[[], object]) -> None:
        getattr(self.module, "_lazy_call", super().lazy_call)(callback)

    # Random numbers

    def default_generator(self, device_index: int | None = None) -> torch.Generator:
        if self._has("init"):
            self.module.init()  # the generators do not exist before
        index = self._index(device_index)
        if self._has("default_generators"):
            return self.module.default_generators[index]
        from .fallbacks.random import ModuleGenerator, draws_on_the_host

        if self._has("get_rng_state") and self._has("set_rng_state"):
            return cast(torch.Generator, ModuleGenerator(self, index, self._has, self._member))
        if draws_on_the_host(self.device(index)):
            return torch.default_generator
        raise UnsupportedError(
            f"the {self.name} backend cannot reach its random state: torch.{self.device_type} "
            "has neither default_generators nor get_rng_state and set_rng_state"
        )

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

    @cached_property
    def _has_streams(self) -> bool:
        """Streams with no events could not wait for each other."""
        if self.is_synchronized_device() or not all(map(self._has, _STREAM_MEMBERS)):
            return False
        return self._defines("Event") or self._has("Event")

    def _defines(self, name: str) -> bool:
        """Whether the module or a subclass has the member. This runs nothing on the device."""
        is_inherited = getattr(type(self), name) is getattr(TorchAccelerator, name)
        return hasattr(self.module, name) or not is_inherited

    @cached_property
    def _fallback(self) -> "FallbackStreams | None":
        """The fallback streams and events, or None if the device's own are used.

        A complete set of its own is used even without overlap, since its graphs accept no others.
        """
        is_host = self.is_synchronized_device() or self.module is torch.cpu
        is_complete = not is_host and all(map(self._defines, (*_STREAM_MEMBERS, "Event")))
        if is_complete or (not is_host and self.supports("concurrent_streams")):
            return None
        from .fallbacks.streams import FallbackStreams

        return FallbackStreams(self)

    @property
    def Stream(self) -> type[Any]:
        return self._fallback.Stream if self._fallback else self._member("Stream")

    @property
    def Event(self) -> type[Any]:
        return self._fallback.Event if self._fallback else with_all_options(self._member("Event"))

    def stream(self, stream: StreamLike | None) -> AbstractContextManager[Any]:
        return self._fallback.using(stream) if self._fallback else self._member("stream")(stream)

    def set_stream(self, stream: StreamLike | None) -> None:
        if stream is not None:
            (self._fallback.switch if self._fallback else self._member("set_stream"))(stream)

    def current_stream(self, device_index: Device = None, *, device: Device = None) -> Any:
        if (fallback := self._fallback) is None:
            return self._on_device("current_stream", device_index, device)
        resolved = fallback.only_device
        if resolved is None or device_index is not None or device is not None:
            index = self._index(device_index, device)
            resolved = resolved or self.device(index)
        return fallback.thread.current.get(resolved) or fallback.defaults[resolved]

    def default_stream(self, device_index: Device = None, *, device: Device = None) -> Any:
        if fallback := self._fallback:
            if fallback.only_device and device_index is None and device is None:
                return fallback.defaults[fallback.only_device]
            return fallback.defaults[fallback.resolve(device_index, device)]
        if self._has("default_stream"):
            return self._on_device("default_stream", device_index, device)
        from concurrent.futures import ThreadPoolExecutor

        index = self._index(device_index, device)
        # The current stream is a thread's own, and a new thread starts on the default one.
        with ThreadPoolExecutor(1) as new_thread:
            return new_thread.submit(self.current_stream, index).result()

    # Memory

    def memory_stats(self, device_index: Device = None, *, device: Device = None) -> dict[str, Any]:
        if self._has("memory_stats") or not self._has("memory_allocated"):
            stats = dict(self._on_device("memory_stats", device_index, device))
        else:
            stats = {
                key: self._on_device(function, device_index, device)
                for key, function in _MEMORY_FUNCTIONS.items()
                if self._has(function)
            }
        if _ALLOCATED in stats:
            stats.setdefault(_RESERVED, stats[_ALLOCATED])
        if _RESERVED_PEAK not in stats and _ALLOCATED_PEAK in stats and _RESERVED in stats:
            index = self._index(device_index, device)
            seen = self._reserved_peaks.get(index, 0)
            peak = max(seen, stats[_RESERVED], stats[_ALLOCATED_PEAK])
            stats[_RESERVED_PEAK] = self._reserved_peaks[index] = peak
        return stats

    @cached_property
    def _reserved_peaks(self) -> dict[int, int]:
        """For each device that keeps no such peak, the most that it was seen to reserve."""
        return {}

    @cached_property
    def _memory_keys(self) -> set[str]:
        return set()

    def _has_memory_stat(self, key: str) -> bool:
        if not (self._memory_keys or self._has("memory_stats") or self._has("memory_allocated")):
            return False
        if not self._memory_keys and self.is_initialized():  # a reading could start the driver
            self._memory_keys.update(self.memory_stats())
        # torch's statistics are empty until the device is first used.
        return key in self._memory_keys or not self._memory_keys

    def reset_peak_memory_stats(
        self, device_index: Device = None, *, device: Device = None
    ) -> None:
        self.require("peak_memory")
        index = self._index(device_index, device)
        self._on_device("reset_peak_memory_stats", index, None)
        if index in self._reserved_peaks:
            self._reserved_peaks[index] = 0

    def total_memory(self, device_index: int | None = None) -> int:
        if (found := self._vendor_properties(self._index(device_index))) is not None:
            return int(found.total_memory)
        if self._has("mem_get_info"):
            return int(self._on_device("mem_get_info", device_index, None)[1])
        import psutil  # slow to import

        return int(psutil.virtual_memory().total)  # a device that names none may share the host's

    def available_memory(self, device_index: int | None = None) -> int:
        if self._has("mem_get_info"):
            return int(self._on_device("mem_get_info", device_index, None)[0])
        if self.supports("memory_stats"):
            return super().available_memory(device_index)
        if self._vendor_properties(self._index(device_index)) is not None:
            return self.total_memory(device_index)  # nothing says how much is in use
        import psutil  # slow to import

        return min(self.total_memory(device_index), int(psutil.virtual_memory().available))

    def empty_cache(self) -> None:
        release = self._member("empty_cache")
        if self.supports("peak_memory"):  # which takes the first reading
            for index in list(self._reserved_peaks):
                self.memory_stats(index)  # a cache shrinks only here, so this keeps its peak
        release()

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
        for capability in ("fp16", "bf16", "fp64"):
            self.supports(capability)  # the first check reads a value, which a capture forbids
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


@cache
def _takes(function: Callable[..., object], arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:  # written in C, with no signature to read
        return True
    return True
