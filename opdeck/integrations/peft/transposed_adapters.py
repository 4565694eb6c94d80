"""peft's adapters on transformers' `Conv1D`, whose weight is transposed while it is float.

A quantized `Conv1D` is an `nn.Linear`, so it also takes tuners that know no transposed weight. peft
does not say which those are, so a copy of the adapter is tried on both kinds of layer.
"""

import copy
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor, nn

from opdeck._utils.errors import tolerating
from opdeck._utils.tensors import seeded_randn
from opdeck.nn import QuantizedLinear
from opdeck.nn.layers import base_layer, float_class, is_transposed_linear, was_transposed

if TYPE_CHECKING:
    from peft.tuners.tuners_utils import BaseTunerLayer

_TOLERANCE = 0.01  # above TF32's error, and far below that of a transposed change


def orient_adapters(model: nn.Module) -> None:
    """Update peft's `fan_in_fan_out`, since quantizing a `Conv1D` transposes its weight."""
    for adapter in model.modules():
        layer = base_layer(adapter)
        is_transposed = is_transposed_linear(layer)
        if layer is not adapter and (is_transposed or _was_conv1d(layer)):
            _orient(adapter, is_transposed)


def _orient(adapter: nn.Module, is_transposed: bool) -> None:
    for part in adapter.modules():
        if hasattr(part, "fan_in_fan_out"):
            part.fan_in_fan_out = is_transposed  # type: ignore[assignment]


def _was_conv1d(layer: nn.Module) -> TypeGuard[QuantizedLinear]:
    return isinstance(layer, QuantizedLinear) and was_transposed(layer)


def require_transposable_adapters(model: nn.Module) -> None:
    """Raise if an adapter would be wrong once its layer is a `Conv1D` again."""
    tried = set()
    for name, adapter in model.named_modules():
        layer = base_layer(adapter)
        if layer is adapter or not _was_conv1d(layer):
            continue
        kind = (type(adapter), layer.weight.shape, *_adapter_names(adapter))
        if kind not in tried and not _takes_conv1d(adapter, layer):
            raise ValueError(
                f"{name or 'the layer'} would become a Conv1D, whose transposed weight its adapter "
                f"({type(adapter).__module__}) does not support: merge and unload it first"
            )
        tried.add(kind)


def _adapter_names(adapter: "BaseTunerLayer") -> list[str]:
    holders = (getattr(adapter, name) for name in getattr(adapter, "adapter_layer_names", ()))
    return sorted({name for holder in holders for name in holder})


@torch.no_grad()
def _takes_conv1d(adapter: "BaseTunerLayer", layer: QuantizedLinear) -> bool:
    for merges in (False, True):
        if (expected := _output(adapter, layer, is_transposed=False, merges=merges)) is None:
            continue  # some tuners cannot merge at all
        found = _output(adapter, layer, is_transposed=True, merges=merges)
        if found is None or (found - expected).norm() > _TOLERANCE * expected.norm():
            return False
    return True


def _output(
    adapter: "BaseTunerLayer", layer: QuantizedLinear, *, is_transposed: bool, merges: bool
) -> Tensor | None:
    """The output of a copy of the adapter on a float layer, or None if it raises."""
    noise = seeded_randn(device=layer.weight.device)
    base = _float_layer(layer, is_transposed)
    with tolerating(Exception):
        probe = copy.deepcopy(adapter, {id(layer): base}).float().eval()
        _orient(probe, is_transposed)
        if probe.merged:
            probe.unmerge()
        for weight in probe.parameters():  # a new adapter is zero, and would hide an error
            if weight.is_floating_point() and weight is not base.weight:
                weight.add_(noise(*weight.shape))
        if merges:
            probe.merge(adapter_names=_adapter_names(probe))
        return (base_layer(probe) if merges else probe)(noise(1, 4, layer.weight.shape[1]))
    return None


def _float_layer(layer: QuantizedLinear, is_transposed: bool) -> nn.Module:
    values = layer.dequantize(torch.float32)
    outputs, inputs = values.shape
    conv1d = float_class(layer)
    with torch.device("meta"):
        base = conv1d(outputs, inputs) if is_transposed else nn.Linear(inputs, outputs)
    base.weight = nn.Parameter(values.T.contiguous() if is_transposed else values)
    base.bias = nn.Parameter(values.new_zeros(outputs))
    return base
