"""An encoder's layers, which round their input with one step for each token."""

from torch import nn

from opdeck.inject.libraries import LIBRARIES
from opdeck.nn.layers import is_bare_product
from opdeck.quantization.products import suits_per_token


def round_per_token(model: nn.Module) -> None:
    """It follows `refine_head`, since a head keeps its input's precision."""
    for library in LIBRARIES:
        for encoder in library.encoders(model):
            for layer in filter(is_bare_product, encoder.modules()):
                if suits_per_token(layer.weight.code_layout):  # type: ignore[union-attr, arg-type]
                    layer.rounds_per_token = True  # type: ignore[assignment]


def rounds_per_token(model: nn.Module) -> bool:
    """Whether any of its layers does."""
    return any(vars(module).get("rounds_per_token") for module in model.modules())
