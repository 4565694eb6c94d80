"""What `inject_model` and `dequantize_model` ask of the libraries that a model uses."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from torch import nn

from opdeck._utils.extensions import ExtensionPoint


class Takeover(Protocol):
    """Moves a model that another library quantized onto our kernels, with the same codes."""

    def run(self) -> None:
        """Change the modules. They are rolled back if injection fails."""

    def commit(self) -> None:
        """Change what cannot be rolled back. It is called once nothing can fail any more."""


class LibraryInjection:
    """An integration overrides what it needs. Its modules may be anywhere inside `model`."""

    def while_injecting(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """A context around `inject_model` that removes wrappers from the modules' own code."""
        return contextlib.nullcontext()

    def takeovers(self, model: nn.Module) -> Iterable[Takeover]:
        return ()

    def trained_modules(self, model: nn.Module) -> Iterable[nn.Module]:
        """The modules that must stay in float, such as adapters."""
        return ()

    def frozen_original(self, module: nn.Module) -> nn.Module | None:
        """The original layer, if `module` is a wrapper that holds trainable copies of it."""
        return None

    def encoders(self, model: nn.Module) -> Iterable[nn.Module]:
        """The submodels that process all tokens at once, and are not part of one that generates."""
        return ()

    def follow_layers(self, model: nn.Module) -> None:
        """Called after layers were quantized or dequantized, which may transpose their weights."""

    def methods_on_kernels(self, kind: type[nn.Module]) -> Mapping[str, Callable[..., object]]:
        """Replacements for the class's methods, by name, that use opdeck's kernels."""
        return {}

    def before_dequantizing(self, model: nn.Module) -> None:
        """Raise if the model would compute something else once it is in float."""

    def after_injection(self, model: nn.Module) -> None:
        """The last step of `inject_model`, after which nothing can fail."""

    def after_dequantizing(self, model: nn.Module) -> None:
        """The last step of `dequantize_model`."""


LIBRARIES: ExtensionPoint[LibraryInjection] = ExtensionPoint("injection")
