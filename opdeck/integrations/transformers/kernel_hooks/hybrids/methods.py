"""Runs a mixer's own code with our substitutes under the names of the functions that it calls.

The `kernels` package can reach those functions too, but it is optional, and its earlier releases
change one for all models. Here no module, class or function of transformers' is changed.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from types import FunctionType
from typing import TypeGuard

from torch import nn

from opdeck._utils.objects.functions import code_in, rebuilt
from opdeck._utils.objects.methods import is_class_forward
from opdeck.graphs.guards.guard import Guard
from opdeck.graphs.guards.trace import Trace, is_library_function, trust
from opdeck.graphs.modes import is_plain_inference
from opdeck.inject.batch_invariant.gates import (
    GATES,
    BatchInvariantGates,
    is_on_host,
    without_invariant_gates,
)

from .substitute import Substitute, checked

trust("transformers", "kernels")

Function = Callable[..., object]


def _discover() -> dict[str, Substitute]:
    found = {}
    for file in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if file.name != "methods":
            module = importlib.import_module(f".{file.name}", __package__)
            found.update({each.name: each for each in getattr(module, "SUBSTITUTES", ())})
    return found


SUBSTITUTES = _discover()  # by the name that modeling files give the function


def methods_on_kernels(kind: type[nn.Module]) -> dict[str, Function]:
    """A replacement for each of the class's methods that leads to a function which we serve."""
    methods = {}
    bases = set(kind.__mro__) - set(nn.Module.__mro__)
    for name in {name for base in bases for name in vars(base)}:
        member = inspect.getattr_static(kind, name)
        if isinstance(member, FunctionType) and not name.startswith("__"):
            namespace = getattr(inspect.unwrap(member), "__globals__", {})
            if SUBSTITUTES.keys() & namespace and _Rebinding(kind, name).function:
                methods[name] = _method(kind, name)
    return methods


def _method(kind: type[nn.Module], name: str) -> Function:
    latest = _Rebinding(kind, name)

    def method(self: nn.Module, *args: object, **kwargs: object) -> object:
        nonlocal latest
        if is_plain_inference():
            if getattr(kind, name) is not latest.stock or not latest.guard.holds():
                latest = _Rebinding(kind, name)
                latest.guard.trace.count_as_run()
            if latest.function and not _has_other_kernel(self):
                has_host_gates = latest.has_gates and is_on_host(args, kwargs)
                with BatchInvariantGates() if has_host_gates else nullcontext():
                    return latest.function(self, *args, **kwargs)
        return getattr(kind, name)(self, *args, **kwargs)

    method.__signature__ = inspect.signature(getattr(kind, name))  # type: ignore[attr-defined]
    return method


class _Rebinding:
    """A copy of a method that calls the substitutes, directly or through its file's helpers.

    `function` is None if it would call none of them. It is valid while `guard` holds.
    """

    def __init__(self, kind: type[nn.Module], name: str) -> None:
        self.has_gates = False
        self._trace = Trace()
        self._trace.types.add(kind)
        self._seen: dict[object, Function | None] = {}
        self.stock = getattr(kind, name)
        self.function = self._rebound(self.stock)
        self.guard = Guard(self._trace, tensors=False)

    def _rebound(self, function: object) -> Function | None:
        if not (isinstance(function, FunctionType) and is_library_function(function)):
            return None
        if function not in self._seen:
            self._seen[function] = None  # it may call itself
            self._seen[function] = self._copy_of(function)
        return self._seen[function]

    def _copy_of(self, function: FunctionType) -> Function | None:
        namespace, codes = function.__globals__, list(code_in(function.__code__))
        for code in codes:
            self._trace.add_code(code, namespace)
        if inner := getattr(function, "__wrapped__", None):
            copy = self._rebound(inner)
            return copy and rebuilt(function, cells={inner: copy})
        names = {name for code in codes for name in code.co_names}
        replaced: dict[str, object] = {}
        for name in names & namespace.keys():
            if replacement := self._replacement(name, namespace):
                replaced[name] = replacement
        self.has_gates |= bool(replaced) and not GATES.isdisjoint(names)
        return rebuilt(function, replaced) if replaced else None

    def _replacement(self, name: str, namespace: dict[str, object]) -> Function | None:
        value = function = namespace[name]
        if _is_hook(value):
            self._trace.types.add(type(value))
            if _has_kernel(value):
                return None
            function = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
        if not (isinstance(function, FunctionType) and is_library_function(function)):
            return None
        if name not in SUBSTITUTES:
            is_helper = getattr(inspect.unwrap(function), "__globals__", None) is namespace
            return self._rebound(function) if is_helper else None
        ours, stock = checked(SUBSTITUTES[name], function), self._rebound(function) or function

        def substituted(*args: object, **kwargs: object) -> object:
            with without_invariant_gates():
                results = ours(*args, **kwargs)
            return stock(*args, **kwargs) if results is None else results

        return substituted


def _is_hook(value: object) -> TypeGuard[nn.Module]:
    """With the `kernels` package installed, a hooked function is a module around it."""
    return isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name")


def _has_kernel(hook: nn.Module) -> bool:
    return "forward" in vars(hook) and not is_class_forward(hook.forward, hook)


def _has_other_kernel(module: nn.Module) -> bool:
    """Whether the user has installed a `kernels` kernel for one of this module's functions."""
    return any(map(_has_kernel, vars(module).get("_kernel_funcs", {}).values()))
