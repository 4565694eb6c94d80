"""Describes a call of a hooked module by values that can be a cache's key.

A trial is built from the description alone. So its verdict holds for every call that has the same
one, and code that reads anything else fails the trial.
"""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from opdeck._utils.tensors import FLOAT_TYPES

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype)
_FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodType, partial)
# Every module has these. Accelerate's hooks keep a module's forward as `_old_forward`.
_NOT_SETTINGS = frozenset(vars(nn.Module())) - {"training"} | {"forward", "_old_forward"}
_POINTWISE_WIDTH = 256
# In the place of a value that a trial cannot have.
UNKNOWN = ...


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    dimensions: int
    width: int
    transposed: bool
    needs_grad: bool


Named = tuple[tuple[str, Hashable], ...]


class Call(NamedTuple):
    """Each value is a `TensorSpec`, a constant, a function or `UNKNOWN`."""

    hook: str
    kind: type[nn.Module]
    forward: Hashable  # the class's, so that a patch makes another call of it
    attributes: Named
    args: tuple[Hashable, ...]
    kwargs: Named
    device_type: str
    autocast: torch.dtype | None

    @property
    def arguments(self) -> list[Hashable]:
        return [*self.args, *(value for _, value in self.kwargs)]

    @property
    def needs_grad(self) -> bool:
        values = [*self.arguments, *(value for _, value in self.attributes)]
        return any(isinstance(value, TensorSpec) and value.needs_grad for value in values)


def describe(
    hook: str,
    module: nn.Module,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    device_type: str,
    *,
    pointwise: bool,
) -> Call:
    kind = type(module)
    # Other libraries keep counters and closures on a module. In a key, the first would bring a
    # trial at each call, and the second would keep the model alive.
    named = names_in_methods(kind.__mro__, kind.forward)
    attributes = [
        (name, _described(value) if name in named else UNKNOWN)
        for table in (vars(module), module._parameters, module._buffers, module._modules)
        for name, value in table.items()
        if name not in _NOT_SETTINGS
    ]
    is_autocasting = torch.is_autocast_enabled(device_type)
    return Call(
        hook,
        kind,
        kind.forward,
        tuple(attributes),
        tuple([_described(value, pointwise) for value in args]),
        tuple([(name, _described(value, pointwise)) for name, value in kwargs.items()]),
        device_type,
        torch.get_autocast_dtype(device_type) if is_autocasting else None,
    )


@lru_cache(1024)
def names_in_methods(classes: tuple[type, ...], forward: Hashable) -> frozenset[object]:
    """The names and strings in the classes' code. A new `forward` has them looked up again."""
    names: set[object] = set()
    for base in set(classes) - set(nn.Module.__mro__):
        for member in vars(base).values():
            if isinstance(member, FunctionType):
                code = getattr(inspect.unwrap(member), "__code__", member.__code__)
                names.update(code.co_names, code.co_consts)
    return frozenset(names)


def _described(value: object, pointwise: bool = False) -> Hashable:
    if not isinstance(value, Tensor):
        return value if isinstance(value, _CONSTANTS + _FUNCTIONS) else UNKNOWN
    # A subclass, such as a DTensor, has its own idea of each operator.
    is_plain = type(value) in (Tensor, nn.Parameter) and not value.is_nested
    if not is_plain or value.layout is not torch.strided or value.dtype not in FLOAT_TYPES:
        return UNKNOWN
    if (transposed := is_transposed(value)) is None or value.dim() == 0:
        return UNKNOWN
    width = _POINTWISE_WIDTH if pointwise else value.shape[-1]
    needs_grad = value.requires_grad and torch.is_grad_enabled()
    return TensorSpec(value.dtype, value.dim(), width, transposed, needs_grad)


def is_transposed(tensor: Tensor) -> bool | None:
    """Whether its second and third dimensions are swapped in memory. None for any other order."""
    if tensor.is_contiguous():
        return False
    strides = list(tensor.stride())
    transposed = len(strides) == 4 and strides[1] < strides[2]
    if transposed:
        strides[1], strides[2] = strides[2], strides[1]
    return transposed if strides == sorted(strides, reverse=True) else None
