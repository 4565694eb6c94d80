"""Changes modules in place, so that references to them and their hooks stay valid."""

import contextlib
import copy
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn


@contextlib.contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[None]:
    """Put every module back as it was if the block fails. Tensors must not be written to."""
    saved = []
    for module in model.modules():
        attributes = dict(vars(module))
        # Hook handles point at these very dicts, so their contents are restored, not the dicts.
        contents = [(v, v.copy()) for v in attributes.values() if isinstance(v, (dict, set))]
        saved.append((module, type(module), attributes, contents))
    try:
        yield
    except BaseException:
        for module, kind, attributes, contents in saved:
            module.__class__ = kind
            vars(module).clear()
            vars(module).update(attributes)
            for container, content in contents:
                container.clear()
                container.update(content)
        raise


class Method:
    """A method that is set on one module. A copied or pickled module gets its own.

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


def is_unpatched(module: nn.Module) -> bool:
    """Whether its class alone says what it computes. Offloading, for one, replaces `forward`."""
    return "forward" not in vars(module)
