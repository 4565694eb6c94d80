"""Preserves what a peft tuner writes to a quantized base weight, in a merge or an initialization.

The tuner works on float values, which are then stored with stochastic rounding. Rounding to the
nearest code would mostly give the old code back.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from opdeck._migrations.merged_adapters import pop_unmerged_codes
from opdeck._utils.objects.slots import Slot
from opdeck.inject.batch_invariant.forward import add_invariant_forwards, has_invariant_forward
from opdeck.integrations.overrides import overriding
from opdeck.nn.layers import quantized_weights
from opdeck.quantization.algorithms.merging import checksum, with_small_changes
from opdeck.quantization.packed_tensor import Role, has_codes
from opdeck.quantization.weight import QuantizedWeight, from_matrix

from .factors import follow_base_layer

if TYPE_CHECKING:
    from peft.tuners.tuners_utils import BaseTunerLayer


class _Unmerged(TypedDict):
    """A weight's codes from before its first merge, shared by all layers that are tied to it.

    It is plain data, since it is pickled with a merged layer.
    """

    codes: Tensor
    checksum: int  # of the weight as the last merge left it
    adapters: int  # how many are merged into it


_WRITING_INITIALIZATIONS = ("pissa", "olora", "corda", "loftq", "lora_ga")
_UNMERGED: Slot[_Unmerged] = Slot("_opdeck_before_merging")  # on a merged tuner
_by_weight = WeakIdKeyDictionary()  # the same by weight, for a tied layer's first merge


def initializes_from_weight(config: object) -> bool:
    """Whether it is a LoRA configuration that moves part of the base weight into the adapter."""
    initialization = str(getattr(config, "init_lora_weights", ""))
    return initialization.lower().startswith(_WRITING_INITIALIZATIONS)


def initialize(
    stock: Callable[..., object], tuner: "BaseTunerLayer", *args: Any, **kwargs: Any
) -> object:
    """Wraps `update_layer`. The tuner sees a copy-on-write weight, which is stored if changed."""
    if (place := _quantized_place(tuner)) is None:
        result = stock(tuner, *args, **kwargs)
        if has_invariant_forward(tuner.get_base_layer()):  # a float layer of a quantized model
            add_invariant_forwards(part for part in tuner.modules() if type(part) is nn.Linear)
        return result
    layer, name = place
    parameters, weight = layer._parameters, quantized_weights(layer)[name]
    if type(weight) is not QuantizedWeight or weight.role is Role.COPY or weight.is_meta:
        return stock(tuner, *args, **kwargs)
    if any(map(initializes_from_weight, (*args, *kwargs.values()))):
        # OLoRA writes through `.data`, which copy-on-write cannot follow, so it gets floats at
        # once.
        parameters[name] = nn.Parameter(weight.dequantize(), requires_grad=False)
    else:
        parameters[name] = draft = nn.Parameter(from_matrix(weight.matrix, weight.dtype))
        draft.role = Role.COPY  # type: ignore[attr-defined]
    try:
        result = stock(tuner, *args, **kwargs)
    finally:
        written, parameters[name] = getattr(layer, name), weight  # type: ignore[assignment]
    if not has_codes(written):
        values = torch.empty_like(written).copy_(written.detach())
        if not torch.equal(values, weight.dequantize()):
            _write(weight, values)
    elif written.packed is not weight.packed:
        weight.data = written
    follow_base_layer(tuner)
    return result


def merge(
    stock: Callable[..., object], tuner: "BaseTunerLayer", *args: Any, **kwargs: Any
) -> object:
    """Wraps `merge` and `unmerge`. If either raises, the weight and the bias are unchanged."""
    if (place := _quantized_place(tuner)) is None:
        return stock(tuner, *args, **kwargs)
    from opdeck.parallel.shards.quantized import showing_shards

    from .tensor_parallel import own_part_of

    layer, name = place
    overrides = {}
    if whole_change := getattr(tuner, "get_delta_weight", None):
        overrides["get_delta_weight"] = lambda *a, **k: own_part_of(whole_change(*a, **k), layer)
    merged, bias = list(tuner.merged_adapters), layer._parameters.get("bias")
    old_bias = None if bias is None else bias.detach().clone()
    with showing_shards(layer), overriding(tuner, **overrides):
        weight = quantized_weights(layer)[name]
        layer._parameters[name] = values = nn.Parameter(weight.dequantize(), requires_grad=False)
        try:
            result = stock(tuner, *args, **kwargs)
            if tuner.merged_adapters != merged:
                _store(tuner, weight, values.detach(), len(merged))
        except BaseException:
            tuner.merged_adapters[:] = merged
            if bias is not None and old_bias is not None:
                bias.detach().copy_(old_bias)
            raise
        finally:
            layer._parameters[name] = weight  # type: ignore[assignment]
    return result


def _quantized_place(tuner: "BaseTunerLayer") -> tuple[nn.Module, str] | None:
    """The module that holds the tuner's base weight, and that weight's name."""
    layer, name = tuner.get_base_layer(), getattr(tuner, "parameter_name", "weight")
    is_quantized = isinstance(layer, nn.Module) and name in quantized_weights(layer)
    return (layer, name) if is_quantized else None


def _store(
    tuner: "BaseTunerLayer", weight: QuantizedWeight, values: Tensor, merged_before: int
) -> None:
    """Store the float `values` that a merge or an unmerge has left.

    Once no adapter is merged any more, the weight gets its original codes back, unless something
    else has written to it in between.
    """
    before = weight.dequantize(torch.float32)
    unmerged = _unmerged(tuner, weight, checksum(before), merged_before)
    added = len(tuner.merged_adapters) - merged_before
    if unmerged is not None and unmerged["adapters"] + added == 0:
        weight.data = unmerged["codes"].to(weight.device, weight.dtype)
    elif not torch.equal(values, before.to(values.dtype)):  # some tuners change only the bias
        _write(weight, values)
    _UNMERGED.pop(tuner)
    _by_weight.pop(weight, None)
    if unmerged is not None:
        unmerged["adapters"] += added
        unmerged["checksum"] = checksum(weight.dequantize(torch.float32))
        if tuner.merged_adapters:
            _UNMERGED.set(tuner, unmerged)
        if unmerged["adapters"]:
            _by_weight[weight] = unmerged


def _write(weight: QuantizedWeight, values: Tensor) -> None:
    weight.data = from_matrix(with_small_changes(weight.matrix, values), weight.dtype)


def _unmerged(
    tuner: "BaseTunerLayer", weight: QuantizedWeight, found: int, merged_before: int
) -> _Unmerged | None:
    """The saved codes, or None if they no longer apply. `found` is the weight's checksum now."""
    if (codes := pop_unmerged_codes(tuner)) is not None:
        return _Unmerged(codes=codes, checksum=found, adapters=merged_before)
    known = _UNMERGED.get(tuner) if merged_before else _by_weight.get(weight)
    if known is not None and known["checksum"] == found:
        return known
    return None if merged_before else _Unmerged(codes=weight.detach(), checksum=found, adapters=0)
