"""Adds torch's keywords to overrides that have only DeepSpeed's parameters.

They are wrapped when the subclass is defined. opdeck's own backends declare torch's keywords
themselves, which saves them the extra call.
"""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from inspect import Parameter
from typing import Any

from torch.types import Device

from .members.devices import DeviceMembers
from .properties import DeviceProperties

Method = Callable[..., Any]


def complete_overrides(backend: type, interface: type) -> None:
    """Wraps each method of `backend` that accepts or returns less than `interface`'s."""
    positions = _device_positions(interface)
    for name in (*positions, "is_bf16_supported"):
        if (override := _new_method(backend, interface, name)) is None:
            continue
        if name == "is_bf16_supported":
            method = _taking_emulation(override)
        else:
            method = _taking_device(override, positions[name])
        if name == "get_device_properties":
            method = _giving_all_fields(method)
        if method is not override:
            for control in ("cache_clear", "cache_info"):  # under `functools.cache`
                if function := getattr(getattr(backend, name), control, None):
                    setattr(method, control, function)
            setattr(backend, name, method)


@cache
def _device_positions(interface: type) -> dict[str, int]:
    """The members that take `device`, with the place of `device_index` after `self`."""
    positions = {}
    for name, member in inspect.getmembers(interface, inspect.isfunction):
        function = inspect.unwrap(member)
        if "device" in (function.__kwdefaults__ or ()):
            positions[name] = function.__code__.co_varnames.index("device_index") - 1
    return positions


def _new_method(backend: type, interface: type, name: str) -> Method | None:
    """The override in `backend` or a mixin. One from another backend is already wrapped."""
    for owner in backend.__mro__:
        if name in vars(owner):
            break
    method = vars(owner)[name]
    if not (inspect.isfunction(method) or hasattr(method, "cache_clear")):
        return None
    if owner is backend:
        return method
    if interface in owner.__mro__ or owner in interface.__mro__:
        return None

    @wraps(method)
    def from_mixin(self: DeviceMembers, *args: Any, **options: Any) -> Any:
        # A subclass may have further bases between this class and the mixin.
        return getattr(super(backend, self), name)(*args, **options)

    return from_mixin


def _taking_device(override: Method, position: int) -> Method:
    if "device" in (getattr(override, "__kwdefaults__", None) or ()):
        return override
    signature = inspect.signature(override)
    parameters = list(signature.parameters.values())
    if any(p.kind is p.VAR_POSITIONAL for p in parameters[: position + 2]):
        own_name, is_optional, shown = "device_index", True, signature
    else:
        index = parameters[position + 1] if len(parameters) > position + 1 else None
        if index is None or index.kind > index.POSITIONAL_OR_KEYWORD:
            return override  # it takes no device by position
        if index.name != "device" and "device" in signature.parameters:
            return override
        own_name, is_optional = index.name, index.default is not index.empty
        shown = _with_both_keywords(signature, position)

    @wraps(override)
    def method(self: DeviceMembers, *args: Any, device: Device = None, **options: Any) -> Any:
        if len(args) > position:
            given = args[position]
        else:
            given = options.pop(own_name if own_name in options else "device_index", None)
        if given is None and device is None and is_optional:
            return override(self, *args, **options)
        resolved = self._index(given, device)
        if len(args) < position:  # the earlier arguments came by name
            return override(self, *args, **{own_name: resolved}, **options)
        return override(self, *args[:position], resolved, *args[position + 1 :], **options)

    method.__signature__ = shown  # type: ignore[attr-defined]
    return method


def _with_both_keywords(signature: inspect.Signature, position: int) -> inspect.Signature:
    parameters = list(signature.parameters.values())
    parameters[position + 1] = Parameter(
        "device_index", Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=Device
    )
    parameters.append(Parameter("device", Parameter.KEYWORD_ONLY, default=None, annotation=Device))
    return signature.replace(parameters=sorted(parameters, key=lambda parameter: parameter.kind))


def _giving_all_fields(override: Method) -> Method:
    @wraps(override)
    def method(self: DeviceMembers, *args: Any, **options: Any) -> DeviceProperties:
        found = override(self, *args, **options)
        if isinstance(found, DeviceProperties):
            return found
        return DeviceProperties.from_vendor(found, self.name)

    return method


def _taking_emulation(override: Method) -> Method:
    if len(inspect.signature(override).parameters) > 1:
        return override

    @wraps(override)
    def method(self: DeviceMembers, including_emulation: bool = False) -> bool:
        return override(self)

    method.__signature__ = inspect.signature(method, follow_wrapped=False)  # type: ignore[attr-defined]
    return method
