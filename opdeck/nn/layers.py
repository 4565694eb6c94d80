"""What other packages may ask about a module and its matrices, whatever its class is."""

from dataclasses import dataclass

from torch import Tensor, nn

from opdeck._utils.extensions import ExtensionPoint
from opdeck.quantization.weight import QuantizedWeight


@dataclass(frozen=True)
class ForeignLayer:
    """A layer of another library's, whose computation that library declares."""

    matrices: tuple[str, ...]
    is_transposed: bool  # they have a row for each input
    is_experts: bool = False  # they are stacks; otherwise it is a linear layer


class LibraryLayers:
    """What an integration knows of its library's modules. It overrides what it has to say."""

    def describe(self, module: nn.Module) -> ForeignLayer | None:
        return None

    def base_layer(self, module: nn.Module) -> nn.Module | None:
        """The layer that `module` wraps, if it is an adapter."""
        return None

    def follow_class(self, module: nn.Module) -> None:
        """The module has just been given another class."""


LIBRARIES: ExtensionPoint[LibraryLayers] = ExtensionPoint("layers")


def foreign_layer(module: nn.Module) -> ForeignLayer | None:
    return next(filter(None, (library.describe(module) for library in LIBRARIES)), None)


def base_layer(module: nn.Module) -> nn.Module:
    """The layer inside an adapter, or the module itself."""
    for library in LIBRARIES:
        if (layer := library.base_layer(module)) is not None:
            return layer
    return module


def set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Changes it in place, so that references to it and its hooks stay valid."""
    module.__class__ = kind
    for library in LIBRARIES:
        library.follow_class(module)


def quantized_weights(module: nn.Module) -> dict[str, QuantizedWeight]:
    """Its own, without its children's."""
    return {n: w for n, w in module._parameters.items() if isinstance(w, QuantizedWeight)}


def is_quantized(module: nn.Module) -> bool:
    """Whether one of its own parameters is quantized."""
    return bool(quantized_weights(module))


def is_adopted(module: nn.Module) -> bool:
    """Whether opdeck quantized it. A user may also put a quantized weight into any module."""
    return hasattr(type(module), "_become_float")


def is_bare_product(module: nn.Module) -> bool:
    """Whether its class computes just `weight.linear(x, bias)`, which fused code can do for it."""
    return type(module).__name__ == "QuantizedLinear"


def is_transposed_linear(module: nn.Module) -> bool:
    """Whether it is a float linear layer whose weight has a row for each input, as GPT-2's."""
    layer = foreign_layer(module)
    return layer is not None and layer.is_transposed and not layer.is_experts


def is_transposed(module: nn.Module) -> bool:
    """Whether its matrices have a row for each input. Those of an adopted module never have."""
    return (layer := foreign_layer(module)) is not None and layer.is_transposed


def was_transposed(module: nn.Module) -> bool:
    """Whether it is adopted, and its matrices are the transposes of the float ones."""
    own = vars(module)
    return is_adopted(module) and bool("nf" in own or own.get("_was_transposed"))


def takes_floats(module: nn.Module) -> bool:
    """Whether it is adopted, and becomes float again if a state dict has it in float."""
    return getattr(module, "_takes_floats", False) and is_adopted(module)


def matrix_names(module: nn.Module) -> tuple[str, ...]:
    """The parameters that are quantized if the module is."""
    if is_adopted(module):
        return module._matrices  # type: ignore[return-value]
    return ("weight",) if (layer := foreign_layer(module)) is None else layer.matrices


def matrices(module: nn.Module) -> dict[str, Tensor]:
    """With a row for each output."""
    found = {name: getattr(module, name).detach() for name in matrix_names(module)}
    return {name: m.mT for name, m in found.items()} if is_transposed(module) else found
