"""Converts the state of a quantized layer as releases bcdf629 and 47f9230 pickled it.

`QuantizedLinear.__setstate__` calls this too, since a pickle of a subclass names no class of ours.
"""

import copy
import weakref

from torch import nn
from torch.utils.hooks import RemovableHandle

from opdeck._utils.objects.slots import Slot
from opdeck._utils.patching import Need, install_patches
from opdeck._utils.pickles import State
from opdeck.nn.layer_state import QuantizedLayerState, attach_state
from opdeck.nn.state_dict import state_keys
from opdeck.quantization.weight import from_tiles

# The converted layers, and then the modules around them, for `pickles/models.py`.
converted_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# bcdf629's tied modules share one `packed` tensor. The new weight is kept on it, to keep the tie.
_WEIGHT: Slot[nn.Parameter] = Slot("_opdeck_weight")


def fill_layer(layer: nn.Module, state: State, float_class: type[nn.Module] | None) -> None:
    parameters = state["_parameters"]
    if (packed := parameters.pop("packed", None)) is not None:  # bcdf629's
        layout, dtype = state.pop("_layout"), state.pop("_dtype")
        if (weight := _WEIGHT.get(packed)) is None:
            weight = nn.Parameter(from_tiles(packed.detach(), layout, dtype))
            _WEIGHT.set(packed, weight)
        state["_parameters"] = {"weight": weight, **parameters}
    converted = QuantizedLayerState(
        matrices=state.pop("_matrices", ("weight",)),
        float_class=float_class,
        was_transposed=state.pop("_was_transposed", "nf" in state),
        takes_floats=state.pop("_takes_floats", False),
        takes_other_scheme=state.pop("_takes_stored_scheme", False),
    )
    for name in converted.matrices:
        for key in state_keys(name):
            state.pop(key, None)
    vars(layer).update(state)
    prepare_for_hooks(layer)
    attach_state(layer, converted)
    note_converted(layer)
    nn.Module.__setstate__(layer, {})  # last, since it converts a tensor-parallel layer


def note_converted(module: nn.Module) -> None:
    converted_modules.add(module)
    install_patches(Need.EARLIER_PICKLE)


def prepare_for_hooks(module: nn.Module) -> None:
    """Makes it safe to register a state-dict hook on a module that has just been unpickled."""
    # 47f9230 may have pickled a shallow copy of the module too, which shares these tables.
    module._state_dict_hooks = copy.copy(module._state_dict_hooks)
    module._load_state_dict_pre_hooks = copy.copy(module._load_state_dict_pre_hooks)
    # torch counts its keys from zero in each process, and so could replace a pickled hook.
    for key in (*module._state_dict_hooks, *module._load_state_dict_pre_hooks):
        RemovableHandle.next_id = max(RemovableHandle.next_id, key + 1)
