"""`dequantize_model`."""

from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from opdeck.inject.fast_paths import drop_quantized_paths
from opdeck.inject.libraries import LIBRARIES
from opdeck.inject.rollback import all_or_nothing
from opdeck.nn import QuantizedEmbeddingBag, QuantizedWeight
from opdeck.nn.layer_state import FloatWeights, dequantize_module
from opdeck.parallel.runtime.placement import as_local_shards

from .bags import dequantize_bag

Model = TypeVar("Model", bound=nn.Module)


def dequantize_model(model: Model) -> Model:
    """Turn a quantized model back into a float one, in place, and return it.

    Each quantized module gets its original class, and the values that its codes stood for. Ties are
    kept. The weights are trainable, unless some float parameter of the model is frozen. opdeck's
    norms, attention and `generate` stay.

    Raises:
        ValueError: If a layer would become a `Conv1D` under an adapter that cannot take one, such
            as LoKr. Merge and unload the adapter first. The model is left as it was.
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
    """Dequantize these modules, but not their children. Ties among them are kept."""
    floats: FloatWeights = {}
    for module in list(modules):  # a bag loses its child
        if type(module) is QuantizedEmbeddingBag:
            dequantize_bag(module, trainable=trainable)
        else:
            dequantize_module(module, floats, trainable=trainable)
