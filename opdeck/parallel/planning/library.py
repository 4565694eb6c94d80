"""What the planner asks of the library that models come from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from opdeck._utils.extensions import ExtensionPoint

from .policy import Policy


@dataclass(frozen=True)
class Declaration:
    """What a model's own plan says about one module's children, which it lists by name."""

    layers: Sequence[str]  # all the children that it mentions
    gathered: Sequence[str]  # as in `Plan`
    split: Sequence[str]
    policy: Callable[[], Policy | None]  # for the other children; it may raise `UnknownLayout`


class ModelLibrary:
    """The defaults suit plain torch modules. An integration overrides them for its library."""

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
        """The attributes that hold the sizes of the weight's dimensions, or None for torch's."""
        return None

    # What it knows of its models.

    def is_own_class(self, kind: type) -> bool:
        """Whether the library defines the class. Policies for any other class are verified."""
        return False

    def built_in_policy(self, kind: type, module: nn.Module) -> Policy | None:
        """The policy for `module` as an instance of `kind`, which is its class or a base class."""
        return None

    def declarations(self, model: nn.Module) -> Mapping[nn.Module, Declaration]:
        return {}

    # What is left to find by experiment.

    def blocks(self, model: nn.Module) -> Sequence[nn.Module] | None:
        """The modules to search for regions, or None if the model is not from this library."""
        return None

    def candidate_policies(
        self, module: nn.Module, row: str, columns: Sequence[str], parameters: Sequence[str]
    ) -> Iterable[Policy]:
        """The policies worth trying, given that `columns` and `parameters` feed `row`."""
        return ()

    def make_portable(self, meta_copy: nn.Module) -> None:
        """Makes the copy's code run on the CPU."""


_LIBRARIES: ExtensionPoint[ModelLibrary] = ExtensionPoint("planning")


def model_library() -> ModelLibrary:
    return next(iter(_LIBRARIES), ModelLibrary())
