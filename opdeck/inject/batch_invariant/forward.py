"""Finds the modules of a quantized decoder that need the batch-invariant mode, and runs them in it.

The others are left out, since a mode slows every call of torch's.
"""

import inspect
from collections.abc import Iterable
from functools import lru_cache
from types import FunctionType

from torch import nn

from opdeck._utils.objects.functions import code_in
from opdeck._utils.objects.methods import has_own_forward, own_method, remove_method
from opdeck.graphs.guards.trace import is_own_name
from opdeck.inject.methods import FastPath, pickled_as
from opdeck.inject.on_kernels import OnKernels
from opdeck.nn.layers import is_quantized

from .gates import GATES
from .products import invariant_mode_for

INVARIANT_BLOCK = "batch_invariant_block"  # the role in pickles of a fused block under the mode

_WITHOUT_PRODUCTS = (nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class BatchInvariantForward(FastPath):
    """A module's own `forward`, run under the batch-invariant mode."""

    name = "forward"
    is_batch_invariant = True
    ROLE = "batch_invariant_forward"  # in pickles

    def __call__(self, *args: object, **kwargs: object) -> object:
        return invariant_forward(self.module, *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return pickled_as(self.ROLE, self.module)


def invariant_forward(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    with invariant_mode_for(args, kwargs):
        return type(module).forward(module, *args, **kwargs)


def needs_invariant_mode(module: nn.Module) -> bool:
    kind: type = module.stock_class if isinstance(module, OnKernels) else type(module)
    if is_own_name(kind.__module__):
        return False
    names = _names_in_forward(kind)
    if _reads_float_layer(module, names):
        return True
    if isinstance(module, OnKernels):  # its own methods make its gates invariant
        return False
    return _has_float_matrix(module) or not GATES.isdisjoint(names)


def add_invariant_forwards(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if not has_own_forward(module) and needs_invariant_mode(module):
            BatchInvariantForward(module).install()


def has_invariant_forward(module: nn.Module) -> bool:
    return isinstance(own_method(module, "forward"), BatchInvariantForward)


def has_other_forward(module: nn.Module) -> bool:
    return has_own_forward(module) and not has_invariant_forward(module)


def remove_invariant_forwards(model: nn.Module) -> None:
    """Injection does this first, since its checks skip a module that has a `forward` of its own."""
    for module in model.modules():
        if has_invariant_forward(module):
            remove_method(module, "forward")


def _has_float_matrix(module: nn.Module) -> bool:
    if isinstance(module, _WITHOUT_PRODUCTS) or is_quantized(module):
        return False
    return any(parameter.dim() > 1 for parameter in module.parameters(recurse=False))


def _reads_float_layer(module: nn.Module, names: frozenset[str]) -> bool:
    """Whether it may multiply by a child's weight itself."""
    layers = [child for name, child in module.named_children() if name in names]
    return "weight" in names and any(type(layer) is nn.Linear for layer in layers)


@lru_cache(1024)
def _names_in_forward(kind: type[nn.Module]) -> frozenset[str]:
    """The names in its `forward`, and in the methods and same-file functions that this calls."""
    waiting: list[object] = [kind.forward]
    seen = set()
    names: set[str] = set()
    while waiting:
        function = waiting.pop()
        if isinstance(function, FunctionType):
            function = inspect.unwrap(function)
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        for name in {name for code in code_in(function.__code__) for name in code.co_names}:
            names.add(name)
            if not hasattr(nn.Module, name):
                waiting.append(inspect.getattr_static(kind, name, None))
            helper = function.__globals__.get(name)
            if isinstance(helper, FunctionType) and helper.__module__ == function.__module__:
                waiting.append(helper)
    return frozenset(names)
