"""The replacements for peft's methods that write to a quantized weight, or copy one to train it.

Adapters themselves need none, since a quantized layer is still an `nn.Linear` or `nn.Embedding`.
"""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from opdeck._utils.patching import Feature, require_feature, wrap
from opdeck.inject.batch_invariant.forward import add_invariant_forwards
from opdeck.nn.layers import is_quantized

from . import base_weights

if TYPE_CHECKING:
    from peft.tuners.tuners_utils import BaseTuner
    from peft.utils.other import ModulesToSaveWrapper

_REPLACEMENTS = {
    "merge": base_weights.merge,
    "unmerge": base_weights.merge,
    "update_layer": base_weights.initialize,
}

_names: set[str] = set()  # of the methods whose patches are installed
_wrappers: "weakref.WeakSet[Callable[..., object]]" = weakref.WeakSet()


def wrap_in_every_tuner(owner: type[object], name: str) -> None:
    """Wrap the named method in every tuner's layer class, also in those that are defined later."""
    base = next((kind for kind in owner.__mro__ if kind.__name__ == "BaseTunerLayer"), None)
    if base is None:
        raise AttributeError(f"{owner.__name__} is no BaseTunerLayer")

    def on_new_class(kind: type, **options: Any) -> None:
        super(base, kind).__init_subclass__(**options)  # type: ignore[arg-type]
        _wrap_methods(kind)

    _names.add(name)
    base.__init_subclass__ = classmethod(on_new_class)  # type: ignore[assignment, method-assign]
    _wrap_subclasses(base)


def _wrap_methods(kind: type[object]) -> None:
    for name in _names:
        if hasattr(kind, name) and getattr(kind, name) not in _wrappers:
            wrap(kind, name, _REPLACEMENTS[name])
            _wrappers.add(getattr(kind, name))


def _wrap_subclasses(kind: type[object]) -> None:
    for subclass in kind.__subclasses__():
        _wrap_methods(subclass)
        _wrap_subclasses(subclass)


def with_float_copy(
    update: Callable[..., None],
    wrapper: "ModulesToSaveWrapper",
    adapter_name: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Dequantize the copy that `modules_to_save` makes, so that it can be trained."""
    from opdeck.inject.quantize.dequantizing import dequantize_modules
    from opdeck.parallel.runtime.placement import as_local_shards

    update(wrapper, adapter_name, *args, **kwargs)
    copy = wrapper.modules_to_save[adapter_name]
    layers = list(filter(is_quantized, copy.modules()))
    with as_local_shards(copy):
        dequantize_modules(list(copy.modules()), trainable=adapter_name in wrapper.active_adapters)
        add_invariant_forwards(layers)


def check_merging(
    check: Callable[..., None], tuner: "BaseTuner", *args: Any, **kwargs: Any
) -> None:
    if any(map(is_quantized, tuner.modules())):
        require_feature(Feature.MERGING)
    check(tuner, *args, **kwargs)


def check_adapter(
    inject: Callable[..., None],
    tuner: "BaseTuner",
    model: nn.Module,
    adapter_name: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    if any(map(is_quantized, model.modules())):
        config = tuner.peft_config[adapter_name]
        if getattr(config, "modules_to_save", None):
            require_feature(Feature.MODULES_TO_SAVE)
        if base_weights.initializes_from_weight(config):
            require_feature(Feature.INITIALIZING_ADAPTERS)
    return inject(tuner, model, adapter_name, *args, **kwargs)
