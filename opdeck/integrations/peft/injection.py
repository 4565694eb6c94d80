"""What injection must know of peft's adapters."""

from collections.abc import Iterator

from torch import nn

from opdeck.inject.libraries import LibraryInjection

from .factors import follow_base_layer
from .transposed_adapters import orient_adapters, require_transposable_adapters


class _Injection(LibraryInjection):
    def trained_modules(self, model: nn.Module) -> Iterator[nn.Module]:
        for module in model.modules():
            for name in getattr(type(module), "adapter_layer_names", ()):
                if (adapters := module._modules.get(name)) is not None:
                    yield from adapters.modules()

    def frozen_original(self, module: nn.Module) -> nn.Module | None:
        return dict(module.named_children()).get("original_module")

    def follow_layers(self, model: nn.Module) -> None:
        orient_adapters(model)
        for module in model.modules():
            follow_base_layer(module)

    def before_dequantizing(self, model: nn.Module) -> None:
        require_transposable_adapters(model)


extension = _Injection()
