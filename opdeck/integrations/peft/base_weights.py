"""What a tuner writes to a quantized base weight, in a merge or as it is initialized, is kept.

Rounding to the nearest code would mostly give the old one back.
"""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opdeck.integrations.wrapping import attributes, wrap

_UNMERGED = "_opdeck_unmerged"  # a merged layer's attribute, so that copies and pickles have it


@dataclass
class _Unmerged:
    """A weight's codes before its first merge. The layers that are tied to it share this."""

    codes: Tensor
    checksum: int = 0  # of the weight as the last merge left it
    adapters: int = 0


_by_weight: "weakref.WeakValueDictionary[int, _Unmerged]" = weakref.WeakValueDictionary()
_wrapped: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()


def install() -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer

    def on_new_class(kind: type[nn.Module], **options: Any) -> None:
        super(BaseTunerLayer, kind).__init_subclass__(**options)
        _serve(kind)

    for kind in BaseTunerLayer.__subclasses__():
        _serve(kind)
    BaseTunerLayer.__init_subclass__ = classmethod(on_new_class)


def _serve(kind: type[nn.Module]) -> None:
    for name, ours in (("merge", _merge), ("unmerge", _merge), ("update_layer", _initialize)):
        if hasattr(kind, name) and getattr(kind, name) not in _wrapped:
            wrap(kind, **{name: ours})
            _wrapped.add(getattr(kind, name))
    for subclass in kind.__subclasses__():
        _serve(subclass)


def _quantized_place(tuner: Any) -> tuple[nn.Module, str] | None:
    """The module that holds the tuner's base weight, and that weight's name."""
    from opdeck.nn import QuantizedWeight

    layer, name = tuner.get_base_layer(), getattr(tuner, "parameter_name", "weight")
    is_quantized = isinstance(getattr(layer, "_parameters", {}).get(name), QuantizedWeight)
    return (layer, name) if is_quantized else None


def _initialize(stock: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    from opdeck.quantization.algorithms.merging import keeping_small_changes

    place = _quantized_place(tuner)
    with keeping_small_changes(*place) if place else contextlib.nullcontext():
        return stock(tuner, *args, **kwargs)


def _merge(stock: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Merges or unmerges, or raises and changes nothing."""
    if (place := _quantized_place(tuner)) is None:
        return stock(tuner, *args, **kwargs)
    from opdeck.parallel.layers.adapters import own_part_of
    from opdeck.parallel.shards.quantized import showing_shards

    layer, name = place
    overrides = {}
    if whole_change := getattr(tuner, "get_delta_weight", None):
        overrides["get_delta_weight"] = lambda *a, **k: own_part_of(whole_change(*a, **k), layer)
    merged, bias = list(tuner.merged_adapters), layer._parameters.get("bias")
    old_bias = None if bias is None else bias.detach().clone()
    with showing_shards(layer), attributes(tuner, **overrides):
        weight: Any = layer._parameters[name]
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
            layer._parameters[name] = weight
    return result


def _store(tuner: Any, weight: Any, values: Tensor, merged_before: int) -> None:
    """Once no adapter is left in the weight, it gets its old codes back, unless something else has
    written to it since."""
    from opdeck.quantization.algorithms.merging import checksum, with_small_changes

    before = weight.dequantize(torch.float32)
    found = checksum(before)
    unmerged: Any = vars(tuner).get(_UNMERGED) if merged_before else _by_weight.get(id(weight))
    if isinstance(unmerged, Tensor):  # release 47f9230 pickled the codes alone
        unmerged = _Unmerged(unmerged, found, merged_before)
    if unmerged is None or unmerged.checksum != found:
        unmerged = None if merged_before else _Unmerged(weight.detach())
    added = len(tuner.merged_adapters) - merged_before
    if unmerged is not None and unmerged.adapters + added == 0:
        weight.data = unmerged.codes.to(weight.device, weight.dtype)
    elif not torch.equal(values, before.to(values.dtype)):  # some tuners change only the bias
        weight.data = with_small_changes(weight, values)
    vars(tuner).pop(_UNMERGED, None)
    if unmerged is not None:
        unmerged.adapters += added
        unmerged.checksum = checksum(weight.dequantize(torch.float32))
        _by_weight[id(weight)] = unmerged
        if tuner.merged_adapters:
            vars(tuner)[_UNMERGED] = unmerged
