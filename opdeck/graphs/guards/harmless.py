"""The values that user code may use: those with no side effect and no input that a guard misses.

This is an allowlist. Any value that it does not know counts as harmful.
"""

import enum
import functools
import inspect
import types
from types import BuiltinFunctionType, FunctionType, ModuleType

import torch
from torch import Tensor

from .trace import is_library_name, is_user_module_name

CONSTANTS = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum),
    *(type(...), type(NotImplemented)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
)
_METHODS_IN_C = (BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_CACHED = type(functools.cache(abs))
_BUILTINS = {
    *(abs, all, any, callable, divmod, format, isinstance, issubclass, iter, len, max, min, next),
    *(pow, repr, round, sorted, sum, enumerate, filter, map, reversed, zip, super, type, object),
    *(dict, frozenset, list, set, tuple, types.SimpleNamespace, torch.Size, *CONSTANTS),
}
_STANDARD_PACKAGES = {
    *("abc", "collections", "contextlib", "copy", "dataclasses", "enum", "functools", "itertools"),
    *("math", "operator", "typing"),
}
_INTERFACES = ("abc", "collections.abc", "typing")
_BY_COMPUTED_NAME = {"attrgetter", "methodcaller"}
# The rest of torch also saves, seeds, profiles, compiles and talks to devices and other processes.
_TORCH_MODULES = (
    *("torch.nn.", "torch.functional.", "torch._tensor.", "torch.amp."),
    *("torch.autograd.grad_mode.", "torch.autograd.function."),
)
_TORCH_QUERIES = {
    *(torch.is_tensor, torch.get_default_dtype, torch.get_autocast_dtype),
    *(torch.compiler.is_compiling, torch.jit.is_tracing, torch.jit.is_scripting),
}
_OPERATORS_WITH_EFFECTS = {"_print", "from_file"}
# Attributes of a tensor that no guard watches, or that keep state beside its values.
_UNWATCHED_ATTRIBUTES = {
    *("requires_grad", "requires_grad_", "grad", "backward", "register_hook", "_version"),
    *("data_ptr", "storage", "untyped_storage", "is_pinned", "is_shared", "share_memory_"),
    "data",  # a write through it leaves the tensor's version as it was
}
_PLAIN_SPECIAL_NAMES = {
    *("__class__", "__name__", "__module__", "__init__", "__post_init__", "__call__"),
    *("__getattr__", "__getitem__", "__contains__", "__iter__", "__len__"),
}


def is_harmless_attribute(name: str) -> bool:
    """Most special names, such as `__dict__`, give access to values without naming them."""
    if name.startswith("__") and name.endswith("__"):
        return name in _PLAIN_SPECIAL_NAMES
    return name not in _UNWATCHED_ATTRIBUTES


def is_harmless_module(module: ModuleType) -> bool:
    """Whether user code may name it. Each member that it uses is then checked separately."""
    name = module.__name__
    if name.startswith(("torch.ops", "torch.backends")):  # their members are looked up in C
        return False
    is_known = is_library_name(name) or _package(name) in (*_STANDARD_PACKAGES, "numpy")
    return is_known or (is_user_module_name(name) and "__getattr__" not in vars(module))


def is_harmless_callable(value: object) -> bool:
    """A user's Python function counts as harmless here, since the trace checks it when it runs."""
    if type(value).__name__ == "ufunc":  # numpy's arithmetic
        return True
    if type(value) is _CACHED:  # a cache would hide user code from the trace
        value = inspect.unwrap(value)
        return is_harmless_callable(value) and is_library_name(home_of(value))
    if not isinstance(value, (FunctionType, BuiltinFunctionType, type)):
        return False
    if value in _BUILTINS or value in _TORCH_QUERIES:
        return True
    if isinstance(value, type) and issubclass(value, (BaseException, Tensor, enum.Enum)):
        return True
    module, name = home_of(value), value.__name__
    if hasattr(value, "__wrapped__") and not is_user_module_name(module):
        return is_harmless_callable(value.__wrapped__)
    if _package(module) in _STANDARD_PACKAGES:
        return name not in _BY_COMPUTED_NAME
    if _package(module) != "torch":
        is_known = is_user_module_name(module) or is_library_name(module)
        return is_known and _is_python(value) and not module.endswith("logging")
    if isinstance(value, BuiltinFunctionType):
        return name not in _OPERATORS_WITH_EFFECTS and hasattr(torch.ops.aten, name)
    # torch wraps its pooling functions in one that chooses between two forms.
    return f"{module}.".startswith(_TORCH_MODULES) or value in vars(torch.nn.functional).values()


def is_plain_object(value: object) -> bool:
    """Whether all its state is in its `__dict__`, and all its code is traced."""
    return hasattr(value, "__dict__") and all(map(_is_plain_base, type(value).__mro__))


def _is_plain_base(kind: type) -> bool:
    if kind in (object, types.SimpleNamespace) or kind.__module__ in _INTERFACES:
        return True
    is_traced = is_user_module_name(kind.__module__) or is_library_name(kind.__module__)
    return is_traced and is_harmless_callable(kind) and not vars(kind).get("__slots__")


def _is_python(value: FunctionType | BuiltinFunctionType | type) -> bool:
    if not isinstance(value, type):
        return isinstance(value, FunctionType)
    members = vars(value).values()
    return not any(isinstance(member, _METHODS_IN_C) for member in members)


def home_of(value: FunctionType | BuiltinFunctionType | type) -> str:
    """Its module's name. A function goes by its globals, since `functools.wraps` copies names."""
    name = value.__globals__.get("__name__") if isinstance(value, FunctionType) else None
    return str(name or value.__module__ or "")


def _package(module_name: str) -> str:
    return module_name.partition(".")[0].removeprefix("_")  # as in `_operator`
