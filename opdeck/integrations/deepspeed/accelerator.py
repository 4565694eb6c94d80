"""opdeck's current accelerator as a `DeepSpeedAccelerator`. This module imports DeepSpeed."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.accelerator.abstract_accelerator import DeepSpeedAccelerator
from torch import Tensor

from opdeck.accelerator import Accelerator, get_accelerator

from .builders import SERVED
from .own import own_accelerator, own_builder
from .unserved import UNSERVED, incompatible


def _forwarder(name: str, target: Callable[[], object]) -> property | Callable[..., object]:
    if isinstance(getattr(DeepSpeedAccelerator, name), property):
        return property(lambda self: getattr(target(), name))
    return lambda self, *args, **kwargs: getattr(target(), name)(*args, **kwargs)


def _forwarders() -> dict[str, property | Callable[..., object]]:
    """Forwards each member to opdeck's accelerator if that has it, or else to DeepSpeed's own."""
    return {
        name: _forwarder(name, get_accelerator if hasattr(Accelerator, name) else own_accelerator)
        for name, member in vars(DeepSpeedAccelerator).items()
        if not name.startswith("_")
        and (callable(member) or isinstance(member, property))
        and not (name in _PINNING and _PINS_THROUGH_HOOKS)
    }


def _memory_stat(key: str) -> Callable[..., int]:
    """A memory statistic for DeepSpeed's logs. A missing peak falls back to the current value."""

    def read(self: "OpdeckAccelerator", device_index: int | None = None) -> int:
        stats = self.memory_stats(device_index)
        return int(stats.get(key, stats.get(key.replace("peak", "current"), 0)))

    return read


# Newer versions wrap a device's pinning in bookkeeping of their own, and ask for three hooks.
_PINS_THROUGH_HOOKS = hasattr(DeepSpeedAccelerator, "_torch_pin_memory")
_PINNING = ("pin_memory", "pin_empty", "pin_empty_like", "is_pinned", "unpin_memory")
_meant_as_pinned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

_Forwarding: Any = type("_Forwarding", (DeepSpeedAccelerator,), _forwarders())


class OpdeckAccelerator(_Forwarding):
    """Holds no state, so it follows a later `opdeck.set_accelerator()`."""

    supports_nvtx_domain = True

    def __init__(self) -> None:
        """The base class only sets the three attributes that are properties here."""

    def __repr__(self) -> str:
        return f"<DeepSpeed's view of {get_accelerator()!r}>"

    def __getattr__(self, name: str) -> Any:
        """Looks up any other member on the backend, and then on DeepSpeed's own accelerator."""
        if name.startswith("__"):
            raise AttributeError(name)
        ours = get_accelerator()
        return getattr(ours if hasattr(ours, name) else own_accelerator(), name)

    @property
    def _name(self) -> str:
        return get_accelerator().name

    @property
    def _communication_backend_name(self) -> str:
        return get_accelerator().communication_backend_name()

    @property
    def _compile_backend(self) -> str | Callable[..., object]:
        return get_accelerator().get_compile_backend()

    def device_count(self) -> int:
        ours = get_accelerator()
        ranks = os.environ.get("LOCAL_SIZE", "")  # DeepSpeed's launcher's LOCAL_WORLD_SIZE
        if ours.device_type == "cpu" and ranks.isdecimal():
            return max(ours.device_count(), int(ranks))
        return ours.device_count()

    def visible_devices_envs(self) -> list[str]:
        """DeepSpeed's launcher needs at least one name, even for a backend that has none."""
        return get_accelerator().visible_devices_envs() or own_accelerator().visible_devices_envs()

    # ZeRO calls the members below on every device, without asking what it supports.

    def is_synchronized_device(self) -> bool:
        """If false, ZeRO calls `Tensor.record_stream`, which needs concurrent streams."""
        return not get_accelerator().supports("concurrent_streams")

    def handles_memory_backpressure(self) -> bool:
        return self.is_synchronized_device() or get_accelerator().handles_memory_backpressure()

    def empty_cache(self) -> None:
        if (ours := get_accelerator()).supports("empty_cache"):
            ours.empty_cache()

    def memory_stats(self, device_index: int | None = None) -> dict[str, Any]:
        ours = get_accelerator()
        return ours.memory_stats(device_index) if ours.supports("memory_stats") else {}

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        if (ours := get_accelerator()).supports("peak_memory"):
            ours.reset_peak_memory_stats(device_index)

    reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats
    memory_allocated = _memory_stat("allocated_bytes.all.current")
    memory_reserved = memory_cached = _memory_stat("reserved_bytes.all.current")
    max_memory_allocated = _memory_stat("allocated_bytes.all.peak")
    max_memory_reserved = max_memory_cached = _memory_stat("reserved_bytes.all.peak")

    def op_builder_dir(self) -> str:
        return own_accelerator().op_builder_dir()

    def get_op_builder(self, class_name: str) -> type[Any] | None:
        if class_name in SERVED:
            return SERVED[class_name]
        if class_name in UNSERVED and own_builder(class_name) is None:
            return incompatible(class_name)
        return own_accelerator().get_op_builder(class_name)

    def create_op_builder(self, class_name: str) -> object:
        builder = self.get_op_builder(class_name)
        return None if builder is None else builder()

    @property
    def _torch_pins_host_memory(self) -> bool:
        return get_accelerator().supports("pinned_memory")

    def _torch_pin_memory(self, tensor: Tensor) -> Tensor:
        # Where nothing is page-locked, a copy would only double the memory that offload takes.
        if self._torch_pins_host_memory and not self._torch_is_pinned(tensor):
            return get_accelerator().pin_memory(tensor)
        return tensor

    def _torch_empty_pinned(self, tensor: Tensor, shape: torch.Size) -> Tensor:
        return get_accelerator().pin_memory(tensor.new_empty(()).expand(shape), make_copy=False)

    def _torch_is_pinned(self, tensor: Tensor) -> bool:
        return get_accelerator().is_pinned(tensor)

    if not _PINS_THROUGH_HOOKS:

        def pin_memory(self, tensor: Tensor, align_bytes: int = 1) -> Tensor:
            pinned = self._torch_pin_memory(tensor)
            _meant_as_pinned.add(pinned.untyped_storage())
            return pinned

        def is_pinned(self, tensor: Tensor) -> bool:
            """NVMe offload asserts this of its buffers, even where nothing can be pinned."""
            return tensor.untyped_storage() in _meant_as_pinned or self._torch_is_pinned(tensor)


ADAPTER = OpdeckAccelerator()
