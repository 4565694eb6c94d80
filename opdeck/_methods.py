"""Methods that are set on one module, and not on its class."""

import copy
import inspect
import weakref
from typing import Any

from torch import nn


class Method:
    """A copied or pickled module gets its own.

    A strong reference would be a cycle, which keeps the weights until the collector runs. A
    shallow copy serves a call that outlives the module, as in `load().generate(ids)`.
    """

    def __init__(self, module: nn.Module) -> None:
        self.__setstate__({"module": module, "copy": copy.copy(module)})

    @property
    def module(self) -> Any:
        return self._copy if (module := self._module()) is None else module

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "copy": self._copy}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._module, self._copy = weakref.ref(state["module"]), state.get("copy", state["module"])


class NamedMethod(Method):
    """Passes for the class's own method of that `name`."""

    name: str
    __call__: Any

    @property
    def __signature__(self) -> inspect.Signature:
        """`Trainer` and pipelines choose their arguments by it."""
        return inspect.signature(self._stock())

    @property
    def __func__(self) -> Any:
        """Accelerate wraps this for autocast, and binds it to the module again."""

        def function(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        function.__signature__ = inspect.signature(self._stock().__func__)  # type: ignore[attr-defined]
        return function

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__code__", "__self__"):
            raise AttributeError(name)
        return getattr(self._stock(), name)

    def _stock(self) -> Any:
        return getattr(type(self.module), self.name).__get__(self.module)
