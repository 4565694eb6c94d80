"""What `inject_model` and `dequantize_model` ask of the libraries that a model uses."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from torch import nn

from opdeck._utils.extensions import ExtensionPoint


class Takeover(Protocol):
    """Moves a model that another library quantized onto our kernels, with the same codes."""

    def run(self) -> None:
        """Changes only modules, which a failure puts back."""

    def commit(self) -> None:
        """Changes the rest, once nothing can fail."""


class LibraryInjection:
    """An integration overrides what it needs. Its modules may be anywhere inside `model`."""

    def while_injecting(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Sets aside, for all of `inject_model`, what would hide the modules' own code."""
        return contextlib.nullcontext()

    def takeovers(self, model: nn.Module) -> Iterable[Takeover]:
        return ()

    def trained_modules(self, model: nn.Module) -> Iterable[nn.Module]:
        """Those that must stay in float, such as adapters."""
        return ()

    def frozen_original(self, module: nn.Module) -> nn.Module | None:
        """If `module` holds trained copies of a layer, that layer."""
        return None

    def encoders(self, model: nn.Module) -> Iterable[nn.Module]:
        """The models that take all their tokens at once, and are no part of one that decodes."""
        return ()

    def follow_layers(self, model: nn.Module) -> None:
        """Layers have been quantized or dequantized, which may have transposed their weights."""

    def methods_on_kernels(self, kind: type[nn.Module]) -> Mapping[str, Callable[..., object]]:
        """By name, methods that compute what the class's do, on our kernels where they can."""
        return {}

    def before_dequantizing(self, model: nn.Module) -> None:
        """Raises if the model would go wrong in float."""

    def after_injection(self, model: nn.Module) -> None:
        """The last step of `inject_model`, after which nothing can fail."""

    def after_dequantizing(self, model: nn.Module) -> None:
        """The last step of `dequantize_model`."""


LIBRARIES: ExtensionPoint[LibraryInjection] = ExtensionPoint("injection")
