"""peft's adapters, for the packages that must see through them."""

from torch import nn

from opdeck.nn.libraries import LibraryLayers


class _Layers(LibraryLayers):
    def base_layer(self, module: nn.Module) -> nn.Module | None:
        unwrap = getattr(module, "get_base_layer", None)
        return None if unwrap is None else unwrap()


extension = _Layers()
