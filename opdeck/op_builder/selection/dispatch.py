"""Routes each device's calls to its kernel. None is loaded until an operator is called."""

from collections.abc import Callable, Iterable
from ctypes import CDLL
from functools import cache
from typing import Any

import torch

from opdeck._utils.devices import is_functionalized
from opdeck._utils.torch_internals import OpOverload, constant_when_compiled, with_aliasing
from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import REFERENCE, Kernel
from opdeck.op_builder.contract.target import target_for

from . import choice
from .locks import lock_for

_HOST = torch.device("cpu")
_routes: dict[tuple[str, str], Kernel] = {}  # by op and device type
_unregister: dict[tuple[str, str], Callable[[], None]] = {}
_replayable: dict[OpOverload, CDLL | None] = {}  # the library that serves each on the CPU


def reset_kernels() -> None:
    """Forget every choice of kernel; the next call of each op chooses again."""
    for key in list(_routes):
        _unroute(key)
    _replayable.clear()
    choice.forget()


def replayable_library(overload: OpOverload) -> CDLL | None:
    """The C++ library that runs this operator on the CPU, if a graph can record its work."""
    return _replayable.get(overload)


def kernels_in_use(builders: Iterable[Declaration]) -> dict[str, Kernel]:
    """The kernel of each of these ops that has been called or loaded on its target."""
    routes = {b.NAME: _routes.get((b.qualified_name, b.target.device_type)) for b in builders}
    return {name: kernel for name, kernel in routes.items() if kernel}


def activate(builder: Declaration) -> Kernel:
    """Choose the builder's kernel, and route calls to it if its target is the one in use."""
    target = builder.target
    kernel, is_final = choice.select(builder)
    if is_final and target.name == target_for(target.device_type).name:
        key = (builder.qualified_name, target.device_type)
        with lock_for(("route", *key)):
            if _routes.get(key) is not kernel:
                _unroute(key)
                if kernel.register:  # native calls skip Python from here on
                    _unregister[key] = kernel.register(builder.namespace)
                _routes[key] = kernel
                if target.device_type == "cpu":
                    _note_replayable(builder, kernel)
    return kernel


def _note_replayable(builder: Declaration, kernel: Kernel) -> None:
    for operator in builder.kernel_operators.values():
        can_record = operator.replayable and kernel.register
        _replayable[operator.overload] = kernel.library if can_record else None


def run(builder: type[Declaration], operator: str, *args: Any) -> Any:
    """The default kernel of every operator: find the device's kernel, and call it."""
    device = _HOST
    for arg in args:
        if isinstance(first := arg[0] if type(arg) is list and arg else arg, torch.Tensor):
            device = first.device
            break
    function = routed_kernel(builder, _type_of(device)).functions[operator]
    return with_aliasing(function, *args) if is_functionalized(device) else function(*args)


def routed_kernel(builder: type[Declaration], device_type: str) -> Kernel:
    """The kernel to which calls on that device go."""
    return _routes.get((builder.qualified_name, device_type)) or activate(
        builder(target_for(device_type))
    )


@constant_when_compiled
def has_kernel(builder: type[Declaration], operator: str, device_type: str) -> bool:
    """Whether the operator runs on something other than its reference on that device.

    A reference is a chain of small calls, each of which is a launch on a GPU. So layers and
    optimizers ask this, and otherwise use torch's own fused operator. The references themselves
    stay plain, since kernels are checked against them.
    """
    kernel = _routes.get((builder.qualified_name, device_type))
    if kernel is None and device_type == "meta":  # nothing runs there
        return True
    kernel = kernel or routed_kernel(builder, device_type)
    return kernel.operators.get(operator, REFERENCE) != REFERENCE


@cache
def _type_of(device: torch.device) -> str:
    """`device.type` builds a new string at each access."""
    return device.type


def _unroute(key: tuple[str, str]) -> None:
    _routes.pop(key, None)
    if undo := _unregister.pop(key, None):
        undo()
