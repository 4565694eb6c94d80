"""Puts ops into torch's dispatcher, and routes each device's calls to its kernel."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from opdeck._import_hook import when_imported

from . import _selection
from ._kernel import Kernel
from ._locks import lock_for
from ._target import Target

if TYPE_CHECKING:
    from ._builder import OpBuilder

_libraries: dict[tuple[str, str], torch.library.Library] = {}
_routes: dict[tuple[str, str], Kernel] = {}  # by op and device type
_unregister: dict[tuple[str, str], Callable[[], None]] = {}
_resolver: Callable[[str], Target] | None = None
_current_device_type: Callable[[], str] = partial(str, "cpu")


def set_target_resolver(resolver: Callable[[str], Target]) -> None:
    """Let the layer above say which kernels each device type takes."""
    global _resolver
    _resolver = resolver


def set_default_device_type(current: Callable[[], str]) -> None:
    global _current_device_type
    _current_device_type = current


def target_for(device_type: str | None) -> Target:
    if _resolver is None:
        raise RuntimeError("no accelerator layer is loaded: import opdeck first")
    return _resolver(device_type or _current_device_type())


def reset_kernels() -> None:
    """Forget every choice of kernel; the next call of each op chooses again."""
    for key in list(_routes):
        _unroute(key)
    _selection.forget()


def kernels_in_use(builders: Iterable[OpBuilder]) -> dict[str, Kernel]:
    """The kernel of each of these ops that has been called or loaded on its target."""
    routes = {b.NAME: _routes.get((b._package, b.target.device_type)) for b in builders}
    return {name: kernel for name, kernel in routes.items() if kernel}


def define(builder: type[OpBuilder]) -> None:
    """Define the op's operators. No kernel is loaded until one of them is called."""
    key = (builder.namespace, builder.NAME)
    if key in _libraries:
        raise TypeError(f"an op named {builder.NAME!r} is already defined in {builder.namespace!r}")
    library = _libraries[key] = torch.library.Library(builder.namespace, "FRAGMENT")
    for schema, operator in zip(builder.schemas, builder._operators(), strict=True):
        library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        library.impl(operator, partial(_run, builder, operator), "CompositeExplicitAutograd")
        torch.library.register_fake(
            f"{builder.namespace}::{operator}", _fake(builder, operator), lib=library
        )
    if (builder._folder / "sharding.py").exists():
        # DTensor takes longer to import than all of opdeck, so its rules wait for it.
        when_imported("torch.distributed.tensor", partial(_load_sharding_rules, builder))


def _load_sharding_rules(builder: type[OpBuilder]) -> None:
    try:
        builder._module("sharding")
    except Exception as error:  # it runs inside someone else's import of DTensor
        warnings.warn(f"op {builder.NAME!r} cannot take DTensors: {error!r}", stacklevel=2)


def activate(builder: OpBuilder) -> Kernel:
    """Choose the builder's kernel, and route calls to it if its target is the one in use."""
    target = builder.target
    kernel, settled = _selection.select(builder)
    if settled and target.name == target_for(target.device_type).name:
        key = (builder._package, target.device_type)
        with lock_for(("route", *key)):
            if _routes.get(key) is not kernel:
                _unroute(key)
                if kernel._register:  # native calls skip Python from here on
                    _unregister[key] = kernel._register(builder.namespace)
                _routes[key] = kernel
    return kernel


def _unroute(key: tuple[str, str]) -> None:
    _routes.pop(key, None)
    if undo := _unregister.pop(key, None):
        undo()


def _run(builder: type[OpBuilder], operator: str, *args: Any, **kwargs: Any) -> Any:
    device_type = _device_type(args)
    kernel = _routes.get((builder._package, device_type))
    if kernel is None:
        kernel = activate(builder(target_for(device_type)))
    return kernel.functions[operator](*args, **kwargs)


def _device_type(args: tuple[Any, ...]) -> str:
    for arg in args:
        first = arg[0] if isinstance(arg, list) and arg else arg
        if isinstance(first, torch.Tensor):
            return first.device.type
    return "cpu"


def _fake(builder: type[OpBuilder], operator: str) -> Callable[..., Any]:
    def fake(*args: Any, **kwargs: Any) -> Any:
        # The reference gives the right shapes too, unless it looks at values.
        shapes = builder._module("fake") if builder._has_module("fake") else None
        function = getattr(shapes, operator, None)
        return (function or getattr(builder._module("reference"), operator))(*args, **kwargs)

    return fake
