"""Copies of modules that can be changed and run without affecting the original."""

from collections.abc import Collection
from typing import TypeVar

from torch import nn

from ..extensions import ExtensionPoint

_Module = TypeVar("_Module", bound=nn.Module)

# The attributes in which a library's layers keep their place in the model.
_POSITION_ATTRIBUTES = ExtensionPoint[Collection[str]]("position_attributes")


def shallow_copy(module: _Module) -> _Module:
    """A copy in evaluation mode and without hooks, whose tensors and children can be replaced."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **vars(nn.Module().eval()))
    vars(copy).pop("_compiled_call_impl", None)
    copy._parameters, copy._buffers = dict(module._parameters), dict(module._buffers)
    for name, child in module._modules.items():
        copy._modules[name] = None if child is None else shallow_copy(child)
    return copy


def structure_key(module: nn.Module) -> tuple[type, str]:
    """Equal for modules that differ only in their values, and so need to be checked once."""
    positions = {name for names in _POSITION_ATTRIBUTES for name in names}
    settings = {}
    for name, value in vars(module).items():
        is_setting = isinstance(value, (bool, int, float, str)) or not name.startswith("_")
        if is_setting and name not in positions:
            is_plain = isinstance(value, (bool, int, float, str, tuple, type(None)))
            settings[name] = value if is_plain else id(value)
    shapes = [tensor.shape for tensor in (*module.parameters(False), *module.buffers(False))]
    return type(module), repr((settings, shapes, list(module._modules)))
