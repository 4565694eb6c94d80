"""`dequantize_model`."""

from typing import Any, TypeVar

from torch import Tensor, nn

from opdeck.graphs.guards.trace import is_own_name
from opdeck.inject.fast_paths import drop_quantized_paths
from opdeck.inject.libraries import LIBRARIES
from opdeck.inject.rollback import all_or_nothing
from opdeck.nn import QuantizedWeight
from opdeck.nn.quantized_module import QuantizedModule
from opdeck.parallel.shards.placement import as_local_shards

from .layers import orient_adapters
from .transposed_adapters import require_transposable_adapters

Model = TypeVar("Model", bound=nn.Module)


def dequantize_model(model: Model) -> Model:
    """Give each quantized weight its float values and each module its class, in place.

    The weights are trainable, unless some float parameter of the model is frozen.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"dequantize_model takes a torch.nn.Module, not {type(model).__name__}")
    trainable = all(p.requires_grad or isinstance(p, QuantizedWeight) for p in model.parameters())
    with all_or_nothing(model), as_local_shards(model):
        require_transposable_adapters(model)
        dequantize_modules(list(model.modules()), trainable)
        orient_adapters(model)
        drop_quantized_paths(model)
    for module in model.modules():
        notes = (vars(module).get("hf_quantizer"), _quantization_config(module))
        if any(is_own_name(type(note).__module__) for note in notes):
            forget_quantizer(module)
    for library in LIBRARIES:
        library.after_dequantizing(model)
    return model


def dequantize_modules(modules: list[nn.Module], trainable: bool) -> None:
    values: dict[Tensor, nn.Parameter] = {}
    for module in modules:
        if isinstance(module, QuantizedModule):
            module._become_float(values, trainable)
        for name, weight in module._parameters.items():
            if isinstance(weight, QuantizedWeight):
                if weight not in values:
                    values[weight] = nn.Parameter(weight.dequantize(), trainable)
                module._parameters[name] = values[weight]


def _quantization_config(module: nn.Module) -> Any:
    return getattr(vars(module).get("config"), "quantization_config", None)


def forget_quantizer(model: nn.Module) -> None:
    """Takes away what `from_pretrained` notes on a quantized model."""
    for name in ("hf_quantizer", "is_quantized", "quantization_method"):
        vars(model).pop(name, None)
    for module in model.modules():
        getattr(vars(module).get("config"), "__dict__", {}).pop("quantization_config", None)
