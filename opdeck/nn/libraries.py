"""What the integrations tell this package about their libraries' modules."""

from dataclasses import dataclass

from torch import nn

from opdeck._utils.extensions import ExtensionPoint


@dataclass(frozen=True)
class ForeignLayer:
    """Describes another library's float layer whose weights do not go through `F.linear`."""

    matrices: tuple[str, ...]
    is_transposed: bool  # they are [in_features, out_features]
    # For stacks of experts, the class that computes on them once quantized. Any other is linear.
    experts_class: type[nn.Module] | None = None

    @property
    def is_experts(self) -> bool:
        return self.experts_class is not None


class LibraryLayers:
    """The extension point's interface. An integration overrides the methods that it can answer."""

    def describe(self, module: nn.Module) -> ForeignLayer | None:
        return None

    def token_tables(self, module: nn.Module) -> list[nn.Embedding]:
        """The embeddings in `module` that are looked up by tokens, besides its input embeddings."""
        return []

    def base_layer(self, module: nn.Module) -> nn.Module | None:
        """The layer that `module` wraps, if it is an adapter."""
        return None

    def follow_class(self, module: nn.Module) -> None:
        """Called after `set_class` has changed the module's class."""


LIBRARIES: ExtensionPoint[LibraryLayers] = ExtensionPoint("layers")


def foreign_layer(module: nn.Module) -> ForeignLayer | None:
    return next(filter(None, (library.describe(module) for library in LIBRARIES)), None)


def set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Change a module's class in place, so that its hooks and references to it stay valid."""
    module.__class__ = kind
    for library in LIBRARIES:
        library.follow_class(module)
