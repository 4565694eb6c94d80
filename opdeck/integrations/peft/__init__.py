"""Makes peft's LoRA merge into quantized layers, and its trained copies of layers float.

`import opdeck` installs it. peft has no registry for either, so its methods are wrapped. Adapters
themselves need nothing, since a quantized layer is an `nn.Linear`.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from . import _split_models

_UNMERGED = "_opdeck_unmerged"


@functools.cache
def install() -> None:
    from peft.tuners import lora
    from peft.utils.other import ModulesToSaveWrapper

    for layer in (getattr(lora, name, None) for name in ("Linear", "Embedding", "ParamWrapper")):
        if layer is not None:
            layer.merge, layer.unmerge = map(_on_float_values, (layer.merge, layer.unmerge))
    ModulesToSaveWrapper.update = _with_float_copy(ModulesToSaveWrapper.update)
    _split_models.install()


def _on_float_values(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> None:
        from opdeck.nn import QuantizedWeight, with_small_changes
        from opdeck.parallel import own_part_of

        layer, name = self.get_base_layer(), getattr(self, "parameter_name", "weight")
        if not isinstance(weight := layer._parameters.get(name), QuantizedWeight):
            return method(self, *args, **kwargs)
        merged = list(self.merged_adapters)
        layer._parameters[name] = values = nn.Parameter(weight.dequantize(), requires_grad=False)
        whole_change = self.get_delta_weight
        self.get_delta_weight = lambda *a, **k: own_part_of(whole_change(*a, **k), layer)
        try:
            method(self, *args, **kwargs)
            if self.merged_adapters == merged:
                return None
            if self.merged_adapters:
                changed = with_small_changes(weight, values.detach())
                vars(self).setdefault(_UNMERGED, weight.detach())
                weight.data = changed
            else:
                weight.data = vars(self).pop(_UNMERGED, values.detach())
        except BaseException:
            self.merged_adapters[:] = merged
            raise
        finally:
            layer._parameters[name] = weight
            del self.get_delta_weight

    return wrapped


def _with_float_copy(update: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(update)
    def wrapped(self: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        from opdeck.inject import dequantize_modules
        from opdeck.parallel import as_slices

        update(self, adapter_name, *args, **kwargs)
        copy = self.modules_to_save[adapter_name]
        with as_slices(copy):
            dequantize_modules(list(copy.modules()), trainable=adapter_name in self.active_adapters)

    return wrapped
