"""The methods that injection sets on a model's modules, and how they are pickled."""

from typing import Any, Generic, Protocol, TypeVar

from torch import nn

from opdeck._utils.extensions import ExtensionPoint
from opdeck._utils.objects.methods import Method, own_method, set_method
from opdeck.graphs.cache import Graph, Graphs, Obstacle

_PICKLE_VERSION = 1

_Graph = TypeVar("_Graph", bound=Graph)


class FastPathExtension(Protocol):
    """An integration that has fast paths for its library's models."""

    def add(self, model: nn.Module) -> None: ...

    def complete(self, model: nn.Module) -> None:
        """Adds those that go around a module's class, once that no longer changes."""

    def rebuild(self, role: str, *arguments: Any) -> object:
        """What it would put in that place today. A module among the arguments may be empty yet."""


EXTENSIONS: ExtensionPoint[FastPathExtension] = ExtensionPoint("fast_paths")


class FastPath(Method):
    """A method that `inject_model` sets on one module, to give the same results sooner.

    It is the one class that a pickle names for fused blocks, graphs, attention and norms. A pickle
    says only where each was, and loading builds what this release would put there.
    """

    is_batch_invariant = False  # whether the class's code runs under `batch_invariant_mode`

    def applies(self) -> bool:
        """Whether the module, as it is now, should get it."""
        return True

    def install(self) -> None:
        set_method(self)

    def __reduce__(self) -> tuple[object, ...]:
        return pickled_as(self.name, self.module)

    @classmethod
    def rebuild(cls, version: int, role: str, *arguments: Any) -> object:
        """For pickles only."""
        if version > _PICKLE_VERSION:
            raise ValueError("this model was pickled by a later release of opdeck: upgrade it")
        for extension in EXTENSIONS:
            return extension.rebuild(role, *arguments)
        raise ImportError("import the library of this module's model before loading it")


def pickled_as(role: str, *arguments: object) -> tuple[object, ...]:
    """For `__reduce__`. The role and the arguments are a stored format."""
    return FastPath.rebuild, (_PICKLE_VERSION, role, *arguments)


class PassThrough(FastPath):
    """What a pickled method becomes if this release has no fast path for it."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__(module)
        self.name = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        return getattr(type(module), self.name)(module, *args, **kwargs)


class GraphedMethod(FastPath, Generic[_Graph]):
    """It keeps graphs from call to call."""

    def __init__(self, module: nn.Module, obstacle: Obstacle) -> None:
        super().__init__(module)
        self.graphs: Graphs[_Graph] = Graphs(obstacle)

    def install(self) -> None:
        super().install()
        FreeGraphs(self.module).install()


class FreeGraphs(FastPath):
    """Moving or casting a model frees its graphs, which would keep the old weights alive."""

    name = "_apply"

    def __call__(self, *args: Any, **kwargs: Any) -> nn.Module:
        module = self.module
        for graphs in graphs_of(module):
            graphs.clear()
        return type(module)._apply(module, *args, **kwargs)


def graphs_of(module: nn.Module) -> list[Graphs[Graph]]:
    methods = (own_method(module, name) for name in ("forward", "generate"))
    return [method.graphs for method in methods if isinstance(method, GraphedMethod)]
