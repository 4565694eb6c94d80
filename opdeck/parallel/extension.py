"""What tensor parallelism asks of the libraries whose models and adapters it shards."""

import contextlib
from collections.abc import Callable, Mapping

from torch import nn

from opdeck._utils.extensions import ExtensionPoint
from opdeck._utils.torch_internals import Kwargs

from .ranks.group import TensorParallelGroup


class CallConventions:
    """What the arguments and outputs of a library's models mean. These suit any module."""

    # The attribute of a block that holds its function for activation checkpointing.
    checkpoint_attribute: str | None = None

    def harmless_arguments(self, model: nn.Module, method: str) -> tuple[str, ...]:
        """Those in which ranks may differ, since they only add to what is returned."""
        return ()

    def compared_parts(self, name: str, value: object) -> Mapping[str, object] | None:
        """What the ranks compare of an argument of the library's own class, by name."""
        return None

    def computes_loss(self, kwargs: Kwargs) -> bool:
        return False

    def replicated_keys(self, output: Mapping[str, object]) -> list[str]:
        """The entries of an output that cannot be values by head."""
        return list(output)[:1]

    def generated_tokens(self, output: object) -> object:
        return output


class TensorParallelExtension:
    """An integration overrides what concerns its library."""

    conventions: CallConventions | None = None

    def is_model(self, module: nn.Module) -> bool:
        """Whether it is a model in its own right, which may be called apart from its parent."""
        return False

    def adapt(self, model: nn.Module) -> None:
        """Changes the methods that would take a newly sharded model for a whole one."""

    def language_model_head(self, model: nn.Module) -> nn.Module | None:
        """The output head, if `parallelize_loss` can replace the model's loss."""
        return None

    def parallelize_loss(self, model: nn.Module, group: TensorParallelGroup) -> None:
        pass

    def base_model(self, model: nn.Module) -> nn.Module:
        """The model inside the library's wrapper."""
        return model

    def without_adapters(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Each adapter gives its place to the layer under it, for planning."""
        return contextlib.nullcontext()

    def shard_adapters(self, model: nn.Module, group: TensorParallelGroup) -> None:
        """Shards those that are still whole, as the layers under them are sharded."""

    def before_each_call(self, model: nn.Module) -> Callable[[], None] | None:
        """What must run while the parameters are still DTensors."""
        return None


EXTENSIONS = ExtensionPoint[TensorParallelExtension]("tensor_parallel")


def call_conventions() -> CallConventions:
    """They do not depend on the model's class, since a user's module may wrap a library's."""
    return next((each.conventions for each in EXTENSIONS if each.conventions), CallConventions())
