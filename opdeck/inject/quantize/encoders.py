"""An encoder's layers, which round their input with one step for each token."""

from torch import nn

from opdeck.inject.libraries import LIBRARIES
from opdeck.nn.layers import is_bare_product
from opdeck.nn.linear import QuantizedLinear
from opdeck.quantization.products import suits_per_token


def round_per_token(model: nn.Module) -> None:
    """It follows `refine_head`, since a head keeps its input's precision."""
    for library in LIBRARIES:
        for encoder in library.encoders(model):
            for layer in encoder.modules():
                if isinstance(layer, QuantizedLinear) and is_bare_product(layer):
                    weight = layer.weight.to_local()
                    if suits_per_token(weight.code_layout):
                        layer.rounds_per_token = weight.rounds_per_token = True


def rounds_per_token(model: nn.Module) -> bool:
    """Whether any of its layers does."""
    return any(vars(module).get("rounds_per_token") for module in model.modules())
