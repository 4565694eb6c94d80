"""A model's method that keeps graphs from call to call."""

import inspect
from typing import Any

from torch import nn

from opdeck.runtime import Graphs

from ._surgery import Method


class GraphedMethod(Method):
    """A copied or pickled model starts with no graphs."""

    name: str

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.graphs = Graphs()

    @property
    def __signature__(self) -> inspect.Signature:
        """`Trainer` and pipelines choose their arguments by it."""
        return inspect.signature(getattr(type(self.module), self.name).__get__(self.module))

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__code__", "__self__"):
            raise AttributeError(name)
        return getattr(getattr(type(self.module), self.name).__get__(self.module), name)


class _Apply(Method):
    """Moving or casting a model frees its graphs, which would keep the old weights alive."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for graphs in graphs_of(self.module):
            graphs.clear()
        return type(self.module)._apply(self.module, *args, **kwargs)


def install(module: nn.Module, method: type[GraphedMethod]) -> None:
    vars(module).update({method.name: method(module), "_apply": _Apply(module)})


def graphs_of(module: nn.Module) -> list[Graphs]:
    return [value.graphs for value in vars(module).values() if isinstance(value, GraphedMethod)]


def execution_path(model: nn.Module) -> str:
    """How the latest `generate`, or an encoder's latest pass, ran and why."""
    paths = (graphs.path for module in model.modules() for graphs in graphs_of(module))
    return next(paths, f"transformers' own code, since {type(model).__name__} gets no graphs")
