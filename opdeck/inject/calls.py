"""Describes a module's call by hashable values, and builds a probe from that description.

A probe is a new instance of the module's class that has only what the description holds. So the
result of a trial on it holds for every call with the same description, and code that reads anything
else fails the trial.
"""

import inspect
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import lru_cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck._utils.torch_internals import is_any_autocast_enabled

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype)
_FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodType, partial)
# Every module has these. Accelerate's hooks keep a module's forward as `_old_forward`.
_NOT_SETTINGS = frozenset(vars(nn.Module())) - {"training"} | {"forward", "_old_forward"}
_POINTWISE_WIDTH, _LEADING_SIZE = 256, 3
# Marks a value that the description cannot hold.
UNKNOWN = ...

_Results = TypeVar("_Results")


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    dimensions: int
    width: int
    transposed: bool
    needs_grad: bool

    @property
    def trial_shape(self) -> tuple[int, ...]:
        """The leading sizes are equal, so that tensors broadcast as those of the real call do."""
        return (*[_LEADING_SIZE] * (self.dimensions - 1), self.width)

    def laid_out(self, values: Tensor) -> Tensor:
        return values.transpose(1, 2) if self.transposed else values


Named = tuple[tuple[str, Hashable], ...]


class Call(NamedTuple):
    """Each value is a `TensorSpec`, a constant, a function or `UNKNOWN`."""

    hook: str
    kind: type[nn.Module]
    forward: Hashable  # the class's, so that patching it changes the key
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
    pointwise: bool = False,
    kind: type[nn.Module] | None = None,
) -> Call:
    """`kind` is the class whose code the call is about, if that is a base of the module's."""
    kind = kind or type(module)
    # Other libraries keep counters and closures on a module. In a key, the first would bring a
    # trial at each call, and the second would keep the model alive.
    named = names_in_methods(kind.__mro__, kind.forward)
    attributes = [
        (name, _described(value) if name in named else UNKNOWN)
        for table in (vars(module), module._parameters, module._buffers, module._modules)
        for name, value in table.items()
        if name not in _NOT_SETTINGS
    ]
    is_autocasting = is_any_autocast_enabled() and torch.is_autocast_enabled(device_type)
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
    """The names and constants in the classes' code. `forward` is only part of the cache's key."""
    names: set[object] = set()
    for base in set(classes) - set(nn.Module.__mro__):
        for member in vars(base).values():
            if isinstance(member, FunctionType):
                code = getattr(inspect.unwrap(member), "__code__", member.__code__)
                names.update(code.co_names, code.co_consts)
    return frozenset(names)


def _described(value: object, pointwise: bool = False) -> Hashable:
    if not isinstance(value, Tensor):
        is_shape = isinstance(value, tuple) and all(type(size) is int for size in value)
        return value if is_shape or isinstance(value, _CONSTANTS + _FUNCTIONS) else UNKNOWN
    # A subclass, such as a DTensor, has its own idea of each operator.
    is_plain = type(value) in (Tensor, nn.Parameter) and not value.is_nested
    if not is_plain or value.layout is not torch.strided or value.dtype not in FLOAT_TYPES:
        return UNKNOWN
    if (transposed := has_transposed_heads(value)) is None or value.dim() == 0:
        return UNKNOWN
    width = _POINTWISE_WIDTH if pointwise else value.shape[-1]
    needs_grad = value.requires_grad and torch.is_grad_enabled()
    return TensorSpec(value.dtype, value.dim(), width, transposed, needs_grad)


def has_transposed_heads(tensor: Tensor) -> bool | None:
    """Whether dimensions 1 and 2 are swapped in memory. None for any other permutation."""
    if tensor.is_contiguous():
        return False
    strides = list(tensor.stride())
    transposed = len(strides) == 4 and strides[1] < strides[2]
    if transposed:
        strides[1], strides[2] = strides[2], strides[1]
    return transposed if strides == sorted(strides, reverse=True) else None


class _Unreadable(dict[str, Tensor | None]):
    """A probe's buffers. Reading one fails the trial, even through `getattr` with a default."""

    def __getitem__(self, name: str) -> NoReturn:
        raise LookupError(f"a trial cannot have {name}")


def call_on_probe(
    code: Callable[..., _Results],
    call: Call,
    make: Callable[[TensorSpec], Tensor],
    tensors: Collection[str] = ("weight",),
) -> _Results:
    """Call `code` with a probe and arguments that fit the description. `make` makes each tensor.

    Of the module's tensors, the probe has only those named in `tensors`.
    """

    def made(value: Hashable) -> object:
        return make(value) if isinstance(value, TensorSpec) else value

    probe = object.__new__(call.kind)
    nn.Module.__init__(probe)
    del probe.training
    named = names_in_methods(call.kind.__mro__, call.forward)
    probe._buffers = unreadable = _Unreadable()
    for name, value in call.attributes:
        if isinstance(value, TensorSpec) and name in tensors and not hasattr(call.kind, name):
            vars(probe)["_parameters"][name] = make(value)
        elif value is not UNKNOWN and not isinstance(value, TensorSpec):
            vars(probe)[name] = value
        elif hasattr(call.kind, name) and name in named:
            raise LookupError(f"a trial would read the class's {name}, and not the module's")
        else:
            unreadable[name] = None
    return code(probe, *map(made, call.args), **{name: made(value) for name, value in call.kwargs})
