"""The kinds of module that can hold quantized weights, and the way from float to those."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opdeck._utils.interrupts import tolerating
from opdeck._utils.module_copies import shallow_copy
from opdeck._utils.tensors import is_conv1d
from opdeck.nn import QuantizedLinear
from opdeck.nn.experts import QuantizedExperts
from opdeck.nn.linear import QuantizedEmbedding, QuantizedScaledEmbedding
from opdeck.nn.quantized_module import QuantizedModule, set_class
from opdeck.parallel.layers.onednn import OneDnnLinear


def quantized_class(module: Any) -> type[QuantizedModule] | None:
    """None for an unknown subclass, which may compute something else."""
    kind = type(module)
    if kind in (nn.Linear, OneDnnLinear) or is_conv1d(module):
        return QuantizedLinear
    if kind is nn.Embedding:
        return QuantizedEmbedding if module.max_norm is None else None
    if not kind.__module__.startswith("transformers."):
        return None
    if isinstance(module, nn.Embedding) and hasattr(module, "embed_scale"):
        return QuantizedScaledEmbedding if _only_scales(module) else None
    # transformers' ExpertsInterface sets these, and with them says what the module computes.
    if vars(module).keys() >= {"has_gate", "has_bias", "is_transposed"}:
        unusual = ("has_post_expert_norm", "_is_expert_parallel")
        is_plain = hasattr(kind.forward, "__wrapped__") and not any(map(vars(module).get, unusual))
        return QuantizedExperts if is_plain else None
    return None


def _only_scales(module: Any) -> bool:
    twin, table = shallow_copy(module), torch.arange(6.0, device="cpu").view(3, 2)
    twin._parameters, twin.padding_idx = {"weight": table}, None
    twin.embed_scale = table[1, 1] if isinstance(module.embed_scale, Tensor) else 3.0
    with tolerating(Exception):
        return torch.equal(type(twin).forward(twin, torch.arange(3, device="cpu")), table * 3)
    return False  # whatever it computes, it is not this


def matrix_names(module: Any) -> tuple[str, ...]:
    if "has_gate" in vars(module):
        return ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    return ("weight",)


def is_transposed(module: nn.Module) -> bool:
    """Whether its float matrices have a row for each input. Quantized ones never have."""
    return is_conv1d(module) or ("has_gate" in vars(module) and bool(module.is_transposed))


def matrices(module: nn.Module) -> dict[str, Tensor]:
    """With a row for each output."""
    found = {name: getattr(module, name).detach() for name in matrix_names(module)}
    return {name: m.mT for name, m in found.items()} if is_transposed(module) else found


def to_quantized(module: Any, weights: Mapping[str, Any]) -> None:
    """Changes the module in place, so that references to it and its hooks stay valid."""
    kind, own = quantized_class(module), vars(module)
    if type(module) not in (nn.Linear, OneDnnLinear, nn.Embedding):
        own["_float_class"] = type(module)
    if kind is QuantizedLinear:
        own["out_features"], own["in_features"] = weights["weight"].shape
    if kind is QuantizedExperts:
        own.update(_matrices=tuple(weights), _was_transposed=module.is_transposed)
        own["is_transposed"] = False
    module._parameters.update(weights)
    set_class(module, kind)


def unwrapped(module: Any) -> Any:
    """The layer inside an adapter of peft's, or the module itself."""
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def orient_adapters(model: nn.Module) -> None:
    """peft notes whether a layer's weight is transposed, which quantizing may have changed."""
    for adapter in model.modules():
        if (layer := unwrapped(adapter)) is not adapter and "nf" in vars(layer):
            for part in adapter.modules():
                if "fan_in_fan_out" in vars(part):
                    vars(part)["fan_in_fan_out"] = is_conv1d(layer)
