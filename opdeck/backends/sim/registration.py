"""Makes "sim" a torch device, in torch's PrivateUse1 slot."""

import os
import warnings
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch

from opdeck._utils import torch_internals as internals
from opdeck._utils.patching import Need, install_patches
from opdeck._utils.schemas import is_view, operator_named

from . import autocast, device_module, kernels, memory, recurrent, timeline, transfers

_KEY = "PrivateUse1"
_COMPOSITE = "CompositeImplicitAutograd"
_DEFAULT_MEMORY = "8GiB"

# These have no CPU kernel of their own, and their generic one would refuse the device.
_GENERIC = ("aten::convolution", "aten::_convolution", "aten::convolution_backward")

_ACCELERATOR = {
    "current_device_index": device_module.current_device,
    "current_stream": device_module.current_stream,
    "device_count": device_module.device_count,
    "device_index": device_module.device,
    "empty_cache": device_module.empty_cache,
    "empty_host_cache": lambda: None,  # pinned blocks are freed at once; torch's own would crash
    "get_memory_info": device_module.mem_get_info,
    "max_memory_allocated": lambda device=None: memory.pool_of(device).peak,
    "max_memory_reserved": lambda device=None: memory.pool_of(device).peak,
    "memory_allocated": lambda device=None: memory.pool_of(device).allocated,
    "memory_reserved": lambda device=None: memory.pool_of(device).allocated,
    "memory_stats": device_module.memory_stats,
    "reset_peak_memory_stats": device_module.reset_peak_memory_stats,
    "set_device_index": device_module.set_device,
    "set_stream": device_module.set_stream,
    "synchronize": device_module.synchronize,
}

_libraries: list[torch.library.Library] = []


def register() -> None:
    with timeline.lock:
        if not _libraries:
            memory.Pool.set_limit(os.environ.get("OPDECK_SIM_MEMORY") or _DEFAULT_MEMORY)
            internals.add_python_device("sim", device_module)
            _libraries.extend(torch.library.Library(name, "IMPL") for name in ("aten", "c10d", "_"))
            _register_kernels(*_libraries)
    install_patches(Need.SIMULATED_DEVICE)
    install_patches(Need.ADDED_DEVICE)
    timeline.keep_backward_on_this_thread()


def serve_accelerator_function(module: ModuleType, name: str) -> None:
    """torch's own asks for C++ hooks, which a device written in Python lacks."""
    setattr(module, name, _ACCELERATOR[name])


def _register_kernels(*libraries: torch.library.Library) -> None:
    aten, c10d, everything = libraries
    own = {
        "aten::empty.memory_format": partial(transfers.empty, torch.ops.aten.empty.memory_format),
        "aten::empty_strided": partial(transfers.empty, torch.ops.aten.empty_strided.default),
        "aten::resize_": transfers.resize,
        "aten::_copy_from": transfers.copy,
        "aten::_to_copy": transfers.to_copy,
        "aten::record_stream": transfers.record_stream,
        "aten::set_": lambda tensor: tensor.set_(tensor.new_empty(0)),
    }
    # The fallback alone would do, but torch would first split many operators into smaller ones.
    on_cpu = internals.operators_with_kernel("CPU")
    for name in {*on_cpu, *_GENERIC, *own}:
        if name.startswith("aten::") and not internals.has_kernel(name, _COMPOSITE):
            aten.impl(name, own.get(name) or partial(_run_named, name), _KEY)
        elif name.startswith("c10d::"):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch's own would look for a "sim" backend
                c10d.impl(name, partial(_run_named, name), _KEY)
    everything.fallback(kernels.run, _KEY)
    for lazy_sign in ("Conjugate", "Negative"):  # resolving one copies, which would recurse
        aten.impl("_copy_from", torch.library.fallthrough_kernel, lazy_sign)
    aten.impl("_has_compatible_shallow_copy_type", transfers.can_swap_data, _KEY)
    aten.impl("_pin_memory", transfers.pin_memory, "CPU")
    aten.impl("is_pinned", transfers.is_pinned, "CPU")
    # The CPU's `empty` must stay native, though it then refuses `pin_memory=True`: torch calls it
    # under locks that other threads await while they hold the GIL.
    recurrent.register(aten)
    autocast.register(aten, everything)


def _run_named(name: str, *args: Any, **kwargs: Any) -> Any:
    return _kernel_for(name)(*args, **kwargs)


@cache
def _kernel_for(name: str) -> Callable[..., Any]:
    operator = operator_named(name)
    if is_view(operator) or name.partition(".")[0] in ("aten::set_", "aten::is_set_to"):
        return partial(operator.redispatch, internals.CPU_KEYS)  # these read no memory
    return partial(kernels.run, operator)
