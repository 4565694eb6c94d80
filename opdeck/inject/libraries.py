"""What `inject_model` and `dequantize_model` tell the library that a model belongs to."""

from torch import nn

from opdeck._utils.extensions import ExtensionPoint


class LibraryInjection:
    """An integration overrides what it needs. Its models may be anywhere inside `model`."""

    def after_injection(self, model: nn.Module) -> None:
        """The last step of `inject_model`, after which nothing can fail."""

    def after_dequantizing(self, model: nn.Module) -> None:
        """The last step of `dequantize_model`."""


LIBRARIES: ExtensionPoint[LibraryInjection] = ExtensionPoint("injection")
