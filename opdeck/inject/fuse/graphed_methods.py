"""A model's method that keeps graphs from call to call."""

from typing import Any

from torch import nn

from opdeck._utils.methods import Method, NamedMethod
from opdeck.graphs.cache import Graphs
from opdeck.parallel.shards.scope import own_method


class GraphedMethod(NamedMethod):
    """A copied or pickled model starts with no graphs."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.graphs = Graphs()


class _Apply(Method):
    """Moving or casting a model frees its graphs, which would keep the old weights alive."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for graphs in graphs_of(self.module):
            graphs.clear()
        return type(self.module)._apply(self.module, *args, **kwargs)


def install(module: nn.Module, method: type[GraphedMethod]) -> None:
    vars(module).update({method.name: method(module), "_apply": _Apply(module)})


def graphs_of(module: nn.Module) -> list[Graphs]:
    methods = (own_method(module, name) for name in ("forward", "generate"))
    return [method.graphs for method in methods if isinstance(method, GraphedMethod)]


def execution_path(model: nn.Module) -> str:
    """How the latest `generate`, or an encoder's latest pass, ran and why."""
    paths = (graphs.path for module in model.modules() for graphs in graphs_of(module))
    return next(paths, f"transformers' own code, since {type(model).__name__} gets no graphs")
