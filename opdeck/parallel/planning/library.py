"""What the planner asks of the library that models come from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from opdeck._utils.extensions import ExtensionPoint

from .policy import Policy


@dataclass(frozen=True)
class Declaration:
    """What a model's own plan says of one module's children, by their names."""

    layers: Sequence[str]  # all that it mentions
    gathered: Sequence[str]  # as in `Plan`
    split: Sequence[str]
    policy: Callable[[], Policy | None]  # of the others; it may raise `UnknownLayout`


class ModelLibrary:
    """These answers are for a program that has only torch. An integration overrides them."""

    # Its layers.

    def is_linear(self, module: nn.Module) -> bool:
        """Whether its class computes what `nn.Linear` does, perhaps with a transposed weight."""
        return False

    def is_embedding(self, module: nn.Module) -> bool:
        """Whether it is a subclass of `nn.Embedding` that can be sharded by vocabulary."""
        return False

    def is_experts(self, module: nn.Module) -> bool:
        """Whether it is a stack of experts that can be sharded by expert."""
        return False

    def size_attributes(self, layer: nn.Module) -> Sequence[str] | None:
        """Those that hold the sizes of its weight's dimensions, unless they are torch's."""
        return None

    # What it knows of its models.

    def is_own_class(self, kind: type) -> bool:
        """What it knows need not hold for a subclass or a replacement, which is verified."""
        return False

    def built_in_policy(self, kind: type, module: nn.Module) -> Policy | None:
        """For `module` as an instance of `kind`, which is its class or a base of that."""
        return None

    def declarations(self, model: nn.Module) -> Mapping[nn.Module, Declaration]:
        return {}

    # What is left to find by experiment.

    def blocks(self, model: nn.Module) -> Sequence[nn.Module] | None:
        """The modules to search for regions, or None if it is none of the library's models."""
        return None

    def candidate_policies(
        self, module: nn.Module, row: str, columns: Sequence[str], parameters: Sequence[str]
    ) -> Iterable[Policy]:
        """Those worth trying, where `columns` and `parameters` make the row's input."""
        return ()

    def make_portable(self, meta_copy: nn.Module) -> None:
        """Makes the copy's code run on the CPU."""


_LIBRARIES: ExtensionPoint[ModelLibrary] = ExtensionPoint("planning")


def model_library() -> ModelLibrary:
    return next(iter(_LIBRARIES), ModelLibrary())
