"""Finding backends: opdeck's own folders, entry points, and a device that only torch knows."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from functools import cached_property, partial

import torch

from opdeck._utils import torch_internals as internals
from opdeck._utils.devices import DeviceTraits
from opdeck._utils.text import unknown

from .abstract import INTERFACE_VERSION, Accelerator
from .errors import BackendUnavailableError, describe
from .members.devices import CAPABILITIES
from .torch_device import TorchAccelerator

GROUP = "opdeck.backends"

Loader = Callable[[], type[Accelerator]]


def find_backends() -> dict[str, Loader]:
    """A loader for each backend, by name. If two have the same name, the first wins."""
    found = own_backends()
    for name, loader in (*_plugins(), *_torch_extension()):
        if name in found and loader.func is _load_plugin:
            found[f"{name} ({loader.args[0].value})"] = partial(
                _raise_unavailable, "its name is taken"
            )
        else:
            found.setdefault(name, loader)
    return found


def own_backends() -> dict[str, Loader]:
    folders = pkgutil.iter_modules(importlib.import_module(GROUP).__path__)
    names = [folder.name for folder in folders if folder.ispkg and folder.name != "_common"]
    return {name: partial(_load_own, name) for name in names}


def check_interface(backend: type[Accelerator] | Accelerator) -> None:
    label = (backend if isinstance(backend, type) else type(backend)).__name__
    if backend.interface_version != INTERFACE_VERSION:
        raise BackendUnavailableError(
            f"{label} is written for interface version {backend.interface_version}, "
            f"and this opdeck has version {INTERFACE_VERSION}"
        )
    if not (_name(backend) and getattr(backend, "device_type", None)):
        raise BackendUnavailableError(f"{label} must set name and device_type")
    if mistake := _mistake_in_settings(backend):
        raise BackendUnavailableError(f"{label}'s {mistake}")


def _mistake_in_settings(backend: type[Accelerator] | Accelerator) -> str | None:
    """A mistake that shows without importing an op. Kernel selection finds the others."""
    capabilities = getattr(backend, "capabilities", ())
    if isinstance(capabilities, Mapping):  # on a class, it may be a property
        for name in capabilities:
            if name not in CAPABILITIES:
                return f"capabilities name {unknown(name, 'capability', CAPABILITIES)}"
    if isinstance(packing := backend.weight_packing, str):
        from opdeck.op_builder.contract.target import WEIGHT_PACKINGS  # slow to import

        if packing not in WEIGHT_PACKINGS:
            return f"weight_packing is {unknown(packing, 'packing', WEIGHT_PACKINGS)}"
    if not isinstance(backend.traits, DeviceTraits | property | cached_property):
        return f"traits must be a DeviceTraits, not {backend.traits!r}"
    if isinstance(backend.technologies, str):
        return f"technologies must be a tuple, such as {(backend.technologies,)}"
    return None


def _load_own(name: str) -> type[Accelerator]:
    backends = inspect.getmembers(importlib.import_module(f"{GROUP}.{name}"), _is_backend)
    return next(backend for _, backend in backends if _name(backend) == name)


def _plugins() -> list[tuple[str, partial[type[Accelerator]]]]:
    try:
        entries = importlib.metadata.entry_points(group=GROUP)
    except Exception as error:  # any installed package's damaged metadata raises here
        return [
            (
                "(plugins)",
                partial(_raise_unavailable, f"entry points are unreadable: {describe(error)}"),
            )
        ]
    return [(entry.name.lower(), partial(_load_plugin, entry)) for entry in entries]


def _load_plugin(entry: importlib.metadata.EntryPoint) -> type[Accelerator]:
    backend = entry.load()
    if not _is_backend(backend):
        raise BackendUnavailableError(f"{entry.value} is not an Accelerator subclass")
    check_interface(backend)
    if _name(backend) != entry.name.lower():
        raise BackendUnavailableError(
            f"{entry.value} has the name {_name(backend)!r}, but its entry point is {entry.name!r}"
        )
    if not isinstance(backend.priority, int | None):
        raise BackendUnavailableError(f"{entry.value} needs a priority that is an integer or None")
    return backend


def _torch_extension() -> list[tuple[str, partial[type[Accelerator]]]]:
    """A PrivateUse1 device such as torch_npu's, which has registered itself with torch."""
    name = internals.added_device_name()
    return [(name, partial(_backend_for_extension, name))] if hasattr(torch, name) else []


def import_extension(name: str) -> Loader | None:
    """Imports `torch_<name>` or `torch<name>`, for a device that torch does not autoload."""
    if not name.isidentifier():
        return None
    for package in (f"torch_{name}", f"torch{name}"):
        if importlib.util.find_spec(package):
            importlib.import_module(package)
            if internals.added_device_name() == name:
                break
    return dict(_torch_extension()).get(name)


def _backend_for_extension(name: str) -> type[Accelerator]:
    members = {
        "name": name,
        "device_type": name,
        "priority": 10,
        "compile_backend": cached_property(lambda self: _compile_backend_for(name)),
        "__module__": __name__,
    }
    return type(f"{name.upper()}Accelerator", (TorchAccelerator,), members)


def _compile_backend_for(device_type: str) -> str:
    return "inductor" if internals.inductor_serves(device_type) else "aot_eager"


def _raise_unavailable(reason: str) -> type[Accelerator]:
    raise BackendUnavailableError(reason)


def _is_backend(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Accelerator)


def _name(backend: object) -> str:
    return str(getattr(backend, "name", "")).lower()
