"""Keeps Accelerate's hooks working on a module whose class changes."""

import types

from torch import nn

from opdeck.nn.libraries import LibraryLayers


class _Layers(LibraryLayers):
    def follow_class(self, module: nn.Module) -> None:
        if "_old_forward" in vars(module):  # the hook calls it, and it is the old class's
            vars(module)["_old_forward"] = types.MethodType(type(module).forward, module)


extension = _Layers()
