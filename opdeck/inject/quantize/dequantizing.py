"""`dequantize_model`."""

from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from opdeck.inject.fast_paths import drop_quantized_paths
from opdeck.inject.libraries import LIBRARIES
from opdeck.inject.rollback import all_or_nothing
from opdeck.nn import QuantizedWeight
from opdeck.nn.layer_state import FloatWeights, dequantize_module
from opdeck.parallel.runtime.placement import as_local_shards

Model = TypeVar("Model", bound=nn.Module)


def dequantize_model(model: Model) -> Model:
    """Give each quantized weight its float values and each module its class, in place.

    The weights are trainable, unless some float parameter of the model is frozen.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"dequantize_model takes a torch.nn.Module, not {type(model).__name__}")
    trainable = all(p.requires_grad or isinstance(p, QuantizedWeight) for p in model.parameters())
    with all_or_nothing(model), as_local_shards(model):
        for library in LIBRARIES:
            library.before_dequantizing(model)
        dequantize_modules(model.modules(), trainable)
        for library in LIBRARIES:
            library.follow_layers(model)
        drop_quantized_paths(model)
    for library in LIBRARIES:
        library.after_dequantizing(model)
    return model


def dequantize_modules(modules: Iterable[nn.Module], trainable: bool) -> None:
    """Their own weights. Ties among them are kept."""
    floats: FloatWeights = {}
    for module in modules:
        dequantize_module(module, floats, trainable=trainable)
