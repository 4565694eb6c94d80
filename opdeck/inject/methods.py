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
        """Add the fast paths that wrap a class's `forward`, once no class changes any more."""

    def rebuild(self, role: str, *arguments: Any) -> object:
        """Rebuild a pickled fast path. A module among the arguments may have no attributes yet."""


EXTENSIONS: ExtensionPoint[FastPathExtension] = ExtensionPoint("fast_paths")


class FastPath(Method):
    """A method that `inject_model` sets on one module, to give the same results faster.

    Fused layers, the graphed `generate` and an encoder's `forward` are fast paths. Each checks
    every call, and falls back to the class's own code if it does not apply. It refers to its module
    weakly, so deleting a model frees its weights at once.

    The class is public only because pickles name it. A pickle records where each fast path was, and
    loading builds the one that the installed release would put there.
    """

    is_batch_invariant = False  # whether the class's code runs under `batch_invariant_mode`

    def applies(self) -> bool:
        """Whether the module, in its present state, should get this fast path."""
        return True

    def install(self) -> None:
        """Set it on its module, in place of the method called `name`."""
        set_method(self)

    def __reduce__(self) -> tuple[object, ...]:
        return pickled_as(self.name, self.module)

    @classmethod
    def rebuild(cls, version: int, role: str, *arguments: Any) -> object:
        """For pickles only."""
        if version > _PICKLE_VERSION:
            raise ValueError("this model was pickled by a later release of opdeck: upgrade it")
        if (extension := next(iter(EXTENSIONS), None)) is None:
            raise ImportError("import the library of this module's model before loading it")
        return extension.rebuild(role, *arguments)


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
    """A fast path that keeps a cache of captured graphs."""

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
