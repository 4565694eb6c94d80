"""Keeps the interface whole in a subclass whose overrides have only DeepSpeed's parameters.

opdeck's own backends spell out torch's keywords, so none of this costs them a call.
"""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch.types import Device

from .events import with_all_options
from .members.devices import DeviceMembers
from .properties import DeviceProperties

Method = Callable[..., Any]


def complete_overrides(backend: type, interface: type) -> None:
    """Wraps those members of `backend` that take or give less than `interface`'s."""
    members = _new_members(backend, interface)
    methods: dict[str, Method] = {
        name: member for name, member in members.items() if inspect.isfunction(member)
    }
    for name, position in _device_positions(interface).items():
        if name in methods and "device" not in (methods[name].__kwdefaults__ or ()):
            methods[name] = _taking_device(methods[name], position)
    if backend.__module__.partition(".")[0] != "opdeck":
        if "get_device_properties" in methods:
            methods["get_device_properties"] = _giving_all_fields(methods["get_device_properties"])
        if "is_bf16_supported" in methods:
            methods["is_bf16_supported"] = _taking_emulation(methods["is_bf16_supported"])
        if members.get("Event") is not None:
            backend.Event = _adapted_event(members["Event"])  # type: ignore[attr-defined]
    for name, method in methods.items():
        if method is not members[name]:
            setattr(backend, name, method)


def _new_members(backend: type, interface: type) -> dict[str, Any]:
    """Its own and its mixins'. What it inherits from another backend is complete already."""
    members: dict[str, Any] = {}
    for base in reversed(backend.__mro__):
        if base is backend or not (issubclass(base, interface) or base in interface.__mro__):
            members.update(vars(base))
        else:
            for name in members.keys() & vars(base).keys():
                del members[name]
    return members


@cache
def _device_positions(interface: type) -> dict[str, int]:
    """The members that take `device`, with the place of `device_index` after `self`."""
    positions = {}
    for name, member in inspect.getmembers(interface, inspect.isfunction):
        function = inspect.unwrap(member)
        if "device" in (function.__kwdefaults__ or ()):
            positions[name] = function.__code__.co_varnames.index("device_index") - 1
    return positions


def _taking_device(override: Method, position: int) -> Method:
    signature = inspect.signature(override)
    parameters = list(signature.parameters.values())
    index = parameters[position + 1] if len(parameters) > position + 1 else None
    if index is None or index.kind > index.POSITIONAL_OR_KEYWORD:
        return override  # it passes on whatever it is given, or takes no device at all
    if index.name != "device" and "device" in signature.parameters:
        return override

    is_optional = index.default is not index.empty

    @wraps(override)
    def method(self: DeviceMembers, *args: Any, device: Device = None, **options: Any) -> Any:
        given = args[position] if len(args) > position else options.pop("device_index", None)
        if given is None and device is None and is_optional:
            return override(self, *args, **options)
        resolved = self._index(given, device)
        if len(args) < position:  # the earlier arguments came by name
            return override(self, *args, **{index.name: resolved}, **options)
        return override(self, *args[:position], resolved, *args[position + 1 :], **options)

    parameters[position + 1] = inspect.Parameter(
        "device_index", index.POSITIONAL_OR_KEYWORD, default=None, annotation=Device
    )
    keyword = inspect.Parameter("device", index.KEYWORD_ONLY, default=None, annotation=Device)
    parameters = sorted([*parameters, keyword], key=lambda parameter: parameter.kind)
    method.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return method


def _giving_all_fields(override: Method) -> Method:
    @wraps(override)
    def method(self: DeviceMembers, *args: Device, **options: Device) -> DeviceProperties:
        found = override(self, *args, **options)
        if isinstance(found, DeviceProperties):
            return found
        return DeviceProperties.from_vendor(found, self.name)

    return method


def _taking_emulation(override: Method) -> Method:
    if len(inspect.signature(override).parameters) > 1:
        return override

    def is_bf16_supported(self: DeviceMembers, including_emulation: bool = False) -> bool:
        return override(self)

    return is_bf16_supported


def _adapted_event(member: property | type) -> property:
    if isinstance(member, type):
        return property(lambda self: with_all_options(member))
    return property(lambda self: with_all_options(member.__get__(self)))
