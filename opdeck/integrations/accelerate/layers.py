"""Keeps Accelerate's hooks working on a module whose class changes."""

import types

from torch import nn

from opdeck.nn.libraries import LibraryLayers


class _Layers(LibraryLayers):
    def follow_class(self, module: nn.Module) -> None:
        if hasattr(module, "_old_forward"):  # the hook calls it, and it is the old class's
            module._old_forward = types.MethodType(type(module).forward, module)  # type: ignore[assignment]


extension = _Layers()
