"""Describes a call of a hooked module by constants, which a cache or the compiler can keep.

A trial is built from the description alone. So its verdict holds for every call that has the same
one, and code that reads anything else fails the trial.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx.experimental.symbolic_shapes import guard_scalar

from opdeck._utils.tensors import FLOAT_TYPES

_PLAIN = (bool, int, float, str, type(None))
_FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodType, partial)
# Accelerate's hooks keep a module's forward under the second name.
_NO_SETTINGS = frozenset(vars(nn.Module())) - {"training"} | {"forward", "_old_forward"}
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
    """Each value is a `TensorSpec`, a constant or `UNKNOWN`."""

    hook: str
    kind: type[nn.Module]
    forward: Hashable  # the class's, so that a patch makes another call of it
    attributes: Named
    args: tuple[Hashable, ...]
    kwargs: Named
    device_type: str
    autocast: torch.dtype | None


def describe(
    hook: str,
    module: nn.Module,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    device_type: str,
    *,
    pointwise: bool,
) -> Call:
    attributes = [
        (name, _described(value))
        for name, value in vars(module).items()
        if name not in _NO_SETTINGS
    ]
    for table in (module._parameters, module._buffers, module._modules):
        for name, value in table.items():
            attributes.append((name, _described(value)))
    is_autocasting = torch.is_autocast_enabled(device_type)
    return Call(
        hook,
        type(module),
        type(module).forward,
        tuple(attributes),
        tuple([_described(value, pointwise) for value in args]),
        tuple([(name, _described(value, pointwise)) for name, value in kwargs.items()]),
        device_type,
        torch.get_autocast_dtype(device_type) if is_autocasting else None,
    )


def _described(value: object, pointwise: bool = False) -> Hashable:
    if isinstance(value, Tensor):
        # A subclass, such as a DTensor, has its own idea of each operator.
        is_plain = type(value) in (Tensor, nn.Parameter) and not value.is_nested
        if not is_plain or value.layout is not torch.strided or value.dtype not in FLOAT_TYPES:
            return UNKNOWN
        if (transposed := is_transposed(value)) is None or value.dim() == 0:
            return UNKNOWN
        width = _POINTWISE_WIDTH if pointwise else value.shape[-1]
        needs_grad = value.requires_grad and torch.is_grad_enabled()
        width = int(guard_scalar(width)) if is_compiling() else width
        return TensorSpec(value.dtype, value.dim(), width, transposed, needs_grad)
    if isinstance(value, _PLAIN):
        return guard_scalar(value) if is_compiling() and isinstance(value, (int, float)) else value
    return value if isinstance(value, _FUNCTIONS) else UNKNOWN


def is_transposed(tensor: Tensor) -> bool | None:
    """Whether its second and third dimensions are swapped in memory. None for any other order."""
    if tensor.is_contiguous():
        return False
    strides = list(tensor.stride())
    transposed = len(strides) == 4 and bool(strides[1] < strides[2])
    if transposed:
        strides[1], strides[2] = strides[2], strides[1]
    for dim in range(1, len(strides)):
        if strides[dim - 1] < strides[dim]:
            return None
    return transposed
