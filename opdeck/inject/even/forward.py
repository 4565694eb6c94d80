"""Finds the modules of a quantized decoder that need even arithmetic, and runs them under it.

The others are left out, since a mode slows every call of torch's.
"""

import inspect
from functools import lru_cache
from types import FunctionType

from torch import Tensor, nn

from opdeck._utils.functions import code_in
from opdeck._utils.methods import has_own_forward, own_method, remove_method
from opdeck._utils.tensors import tensors_in
from opdeck.graphs.guards.trace import is_own_name
from opdeck.graphs.modes import is_plain_inference
from opdeck.inject.methods import FastPath, pickled_as
from opdeck.inject.on_kernels import OnKernels
from opdeck.nn.layers import is_quantized

from .gates import GATES
from .products import even_arithmetic

_WITHOUT_PRODUCTS = (nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class EvenForward(FastPath):
    name = "forward"
    is_even = True
    ROLE = "even_forward"  # in pickles

    def applies(self) -> bool:
        module = self.module
        if isinstance(module, OnKernels) or is_own_name(type(module).__module__):
            return False
        return _has_float_matrix(module) or names_gates(type(module))

    def __call__(self, *args: object, **kwargs: object) -> object:
        return forward_evenly(self.module, *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return pickled_as(self.ROLE, self.module)


def forward_evenly(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    if is_plain_inference() and _is_on_host(tensors_in((args, kwargs))):
        with even_arithmetic():
            return type(module).forward(module, *args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


def has_other_forward(module: nn.Module) -> bool:
    return has_own_forward(module) and not isinstance(module.forward, EvenForward)


def remove_even_forwards(model: nn.Module) -> None:
    """Experiments pass over a module with a forward of its own."""
    for module in model.modules():
        if isinstance(own_method(module, "forward"), EvenForward):
            remove_method(module, "forward")


def _is_on_host(tensors: list[Tensor]) -> bool:
    return bool(tensors) and tensors[0].is_cpu


def _has_float_matrix(module: nn.Module) -> bool:
    if isinstance(module, _WITHOUT_PRODUCTS) or is_quantized(module):
        return False
    return any(parameter.dim() > 1 for parameter in module.parameters(recurse=False))


@lru_cache(1024)
def names_gates(kind: type[nn.Module]) -> bool:
    """Whether its `forward` does, or a method or a function of the same file that this leads to."""
    waiting: list[object] = [kind.forward]
    seen = set()
    while waiting:
        function = waiting.pop()
        function = inspect.unwrap(function) if callable(function) else function
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        namespace = function.__globals__
        for name in {name for code in code_in(function.__code__) for name in code.co_names}:
            if name in GATES:
                return True
            if not hasattr(nn.Module, name):
                waiting.append(inspect.getattr_static(kind, name, None))
            if getattr(namespace.get(name), "__module__", None) == function.__module__:
                waiting.append(namespace[name])
    return False
