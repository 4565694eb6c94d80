"""What tensor parallelism asks of the libraries whose models and adapters it shards."""

import contextlib
from collections.abc import Callable, Mapping

from torch import nn

from opdeck._utils.extensions import ExtensionPoint
from opdeck._utils.torch_internals import Kwargs

from .ranks.group import TensorParallelGroup


class CallConventions:
    """What the arguments and outputs of a library's models mean. The defaults suit any module."""

    # The attribute of a block that holds its function for activation checkpointing.
    checkpoint_attribute: str | None = None

    def harmless_arguments(self, model: nn.Module, method: str) -> tuple[str, ...]:
        """The arguments that may differ between ranks, since they only add to what is returned."""
        return ()

    def compared_parts(self, name: str, value: object) -> Mapping[str, object] | None:
        """The values to compare, by name, for an argument such as a KV cache. None if unknown."""
        return None

    def computes_loss(self, kwargs: Kwargs) -> bool:
        return False

    def replicated_keys(self, output: Mapping[str, object]) -> list[str]:
        """The keys of the outputs that are the same on every rank, and not sharded by head."""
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
        """Replaces the methods of a newly sharded model that assume unsharded weights."""

    def language_model_head(self, model: nn.Module) -> nn.Module | None:
        """The output head, if `parallelize_loss` can replace the model's loss."""
        return None

    def parallelize_loss(self, model: nn.Module, group: TensorParallelGroup) -> None:
        pass

    def base_model(self, model: nn.Module) -> nn.Module:
        """The model inside the library's wrapper."""
        return model

    def without_adapters(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Temporarily replaces each adapter by its base layer, for the planner."""
        return contextlib.nullcontext()

    def shard_adapters(self, model: nn.Module, group: TensorParallelGroup) -> None:
        """Shards the adapters that are still unsharded, in the same way as their base layers."""

    def before_each_call(self, model: nn.Module) -> Callable[[], None] | None:
        """A function to run before each call, while the parameters are still DTensors."""
        return None


EXTENSIONS = ExtensionPoint[TensorParallelExtension]("tensor_parallel")


def call_conventions() -> CallConventions:
    """The conventions apply to every model, since a user's module may wrap a library's."""
    return next((each.conventions for each in EXTENSIONS if each.conventions), CallConventions())
