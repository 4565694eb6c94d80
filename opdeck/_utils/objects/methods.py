"""Methods that are set on one module, and not on its class.

`set_method` puts one there, and `own_method` finds it. A `WrappingMethod` goes around whatever the
module had, and `own_method` looks through it.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn


class _Binding:
    """A weak reference to a module, which makes a shallow copy of it when the module is freed.

    A strong reference would be a cycle, which keeps the weights until the garbage collector runs.
    The copy serves a call that outlives the module, as in `load().generate(ids)`.
    """

    def __init__(self, module: nn.Module, *, keeps_copy: bool = True) -> None:
        self.copy: nn.Module | None = None
        if keeps_copy:
            self._class, self._attributes = type(module), vars(module)
        self.module = weakref.ref(module, self._make_copy if keeps_copy else None)

    def _make_copy(self, _: object) -> None:
        copy = object.__new__(self._class)
        binding = _Binding(copy, keeps_copy=False)
        vars(copy).update(binding._rebound(self._attributes, {}))
        self.copy = copy
        del self._attributes

    def _rebound(self, attributes: dict[str, Any], rebound: dict[int, "Method"]) -> dict[str, Any]:
        """The attributes, with each `Method` replaced by a copy that has this binding."""
        for value in attributes.values():
            if issubclass(type(value), Method) and id(value) not in rebound:
                method = rebound[id(value)] = object.__new__(type(value))
                vars(method).update(self._rebound(vars(value), rebound), _binding=self)
        return {name: rebound.get(id(value), value) for name, value in attributes.items()}


class Method:
    """Imitates the class's own bound method of that `name`. A subclass defines its pickling."""

    name: str
    __call__: Any

    def __init__(self, module: nn.Module) -> None:
        self._binding = _Binding(module)

    @property
    def module(self) -> Any:
        binding = self._binding
        return binding.copy if (module := binding.module()) is None else module

    @property
    def __signature__(self) -> inspect.Signature:
        """`Trainer` and pipelines choose their arguments by it."""
        return inspect.signature(self._stock())

    @property
    def __func__(self) -> Any:
        """Accelerate wraps this for autocast, and binds it to the module again.

        A deep copy binds the same function to the new module, which has a method of its own.
        """
        kind, name = type(self), self.name

        def function(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            for method in vars(module).values():
                if type(method) is kind and method.name == name:
                    return method(*args, **kwargs)
            return getattr(type(module), name)(module, *args, **kwargs)

        function.__signature__ = inspect.signature(self._stock().__func__)  # type: ignore[attr-defined]
        return function

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__code__", "__self__"):
            raise AttributeError(name)
        return getattr(self._stock(), name)

    def _stock(self) -> Any:
        return getattr(type(self.module), self.name).__get__(self.module)


class WrappingMethod(Method):
    """Calls `inner`, which the module had under that name before, or else the class's method."""

    inner: Callable[..., Any] | None


def set_method(method: Method) -> None:
    vars(method.module)[method.name] = method


def own_method(module: nn.Module, name: str) -> Callable[..., Any] | None:
    """The instance attribute of that name, whoever set it, without our `WrappingMethod`."""
    method = module.__dict__.get(name)
    return method.inner if isinstance(method, WrappingMethod) else method


def has_own_method(module: nn.Module, name: str) -> bool:
    return name in module.__dict__


def has_own_forward(module: nn.Module) -> bool:
    """Whether `forward` is replaced on the instance, as offloading does."""
    return has_own_method(module, "forward")


def is_class_forward(method: object, module: nn.Module) -> bool:
    """Whether `method` is just the class's `forward`, bound, as it may be after unpickling."""
    return method == type(module).forward.__get__(module)


def remove_method(module: nn.Module, name: str) -> None:
    """Removes what `own_method` returns."""
    if isinstance(method := getattr(module, name), WrappingMethod):
        method.inner = None
    else:
        delattr(module, name)
