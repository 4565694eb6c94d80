"""The state and state-dict hooks that a quantized module gets, and how it goes back to float."""

import contextlib
import dataclasses
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from opdeck._utils.objects.slots import Slot
from opdeck.quantization.packed_tensor import has_codes
from opdeck.quantization.weight import QuantizedWeight, from_matrix

from .distributed_checkpoint import note_owner
from .libraries import set_class
from .state_dict import form_of, may_become, state_keys, stored_entries, stored_weight

_PICKLE_VERSION = 1

FloatWeights = dict[Tensor, nn.Parameter]  # by the quantized weight, so that ties are kept


@dataclass(frozen=True)
class QuantizedLayerState:
    """What opdeck keeps on each module that it quantized, with that module's state-dict hooks.

    It is public only because the module's pickle names it. Programs have no need to use it.
    """

    matrices: tuple[str, ...] = ("weight",)
    float_class: type[nn.Module] | None = None  # None if the module has kept its class
    was_transposed: bool = False  # the float matrices have a row for each input
    # A state dict may come from a release that left the module in float, or chose another scheme.
    takes_floats: bool = False
    takes_other_scheme: bool = False
    hooks: tuple[RemovableHandle, ...] = dataclasses.field(default=(), repr=False)

    def __getstate__(self) -> dict[str, object]:
        return {"version": _PICKLE_VERSION, **vars(self)}

    def __setstate__(self, state: dict[str, object]) -> None:
        if (version := state.pop("version")) != _PICKLE_VERSION:
            raise ValueError(
                f"a quantized layer has version {version}, and this opdeck reads {_PICKLE_VERSION}"
            )
        vars(self).update(state)

    # The hooks are methods of this class so that pickles can name them.

    @classmethod
    def after_saving(
        cls, module: nn.Module, entries: dict[str, Tensor], prefix: str, metadata: object
    ) -> None:
        if (state := STATE.get(module)) is None:
            return
        for name in _weights_of(module):
            if isinstance(weight := entries.get(prefix + name), QuantizedWeight):
                stored = stored_entries(prefix + name, weight.to_local())
                if prefix + name not in stored:
                    del entries[prefix + name]
                entries.update(stored)
                note_owner(stored, module, name, state.takes_other_scheme)
                for key in _placeholders(module, name):
                    setattr(module, key, None)

    @classmethod
    def before_loading(
        cls,
        module: nn.Module,
        entries: dict[str, Tensor],
        prefix: str,
        metadata: object,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """Replace each weight's stored entries with a `QuantizedWeight`, which torch then loads."""
        if (state := STATE.get(module)) is None or _loads_floats(module, state, entries, prefix):
            return
        try:
            given = _given_weights(module, state, entries, prefix)
        except ValueError as error:
            errors.append(str(error))
            # torch loads the module despite the error, so give it the module's current values.
            entries.update(module.named_parameters(prefix[:-1], recurse=False))
            return
        for name, own in _weights_of(module).items():
            key = prefix + name
            if (weight := given.get(name)) is not None:
                if (form := form_of(own.to_local())) != form_of(weight):
                    own.data = weight.to(own.device, copy=True)
                    if form[1] is not None:  # so that it can become compact again
                        STATE.set(module, dataclasses.replace(state, takes_other_scheme=True))
                weight.round_like(own.to_local())
                entries[key] = own.with_local(weight)
            elif not isinstance(entries.get(key), QuantizedWeight):
                if key in entries:
                    unexpected.append(key)  # a float layer's
                missing.append(state_keys(key)[0])
                entries[key] = own


STATE: Slot[QuantizedLayerState] = Slot("_opdeck_quantized")
# The float parameter that replaced a weight during `load_state_dict`. Tied modules take it too.
_SUCCESSOR: Slot[nn.Parameter] = Slot("_opdeck_successor")


def attach_state(module: nn.Module, state: QuantizedLayerState) -> None:
    _remove_hooks(module)
    # torch sets an attribute on this hook, which a method would refuse.
    saving = module.register_state_dict_post_hook(partial(state.after_saving))
    module._state_dict_hooks.move_to_end(saving.id, last=False)  # type: ignore[attr-defined]
    loading = module.register_load_state_dict_pre_hook(state.before_loading)
    STATE.set(module, dataclasses.replace(state, hooks=(saving, loading)))


def dequantize_module(module: nn.Module, floats: FloatWeights, *, trainable: bool) -> None:
    """Restore a module's float weights and class. `floats` collects the weights, to keep ties."""
    _remove_hooks(module)
    _become_float(module, floats, trainable=trainable)


def require_quantized(module: nn.Module, name: str, given: Tensor | None) -> None:
    """Raise unless `given` can replace that parameter in a module that only runs on codes."""
    own = _weights_of(module).get(name)
    if own is not None and not (isinstance(given, QuantizedWeight) and given.shape == own.shape):
        raise TypeError(f"{name} must be a QuantizedWeight of shape {list(own.shape)}")


def _weights_of(module: nn.Module) -> dict[str, QuantizedWeight]:
    state = STATE.get(module)
    names = state.matrices if state else ()
    held: dict[str, Tensor | None] = {name: module._parameters.get(name) for name in names}
    return {name: weight for name, weight in held.items() if isinstance(weight, QuantizedWeight)}


def _placeholders(module: nn.Module, name: str) -> list[str]:
    """The state-dict keys to set to None on the module, for torch.distributed.checkpoint.

    It looks each key of a state dict up as an attribute.
    """
    keys = (key for key in state_keys(name) if not hasattr(type(module), key))
    return [key for key in keys if getattr(module, key, None) is None]


def _discard(module: nn.Module, attribute: str) -> None:
    with contextlib.suppress(AttributeError):
        delattr(module, attribute)


def _remove_hooks(module: nn.Module) -> None:
    if (state := STATE.get(module)) is not None:
        for hook in state.hooks:
            hook.remove()


def _become_float(module: nn.Module, floats: FloatWeights, *, trainable: bool) -> None:
    state = STATE.pop(module) or QuantizedLayerState(matrices=())
    for name, weight in module._parameters.items():
        if isinstance(weight, QuantizedWeight):
            if weight not in floats:
                values = weight.to_local().dequantize()
                if state.was_transposed and name in state.matrices:
                    values = values.mT.contiguous()
                floats[weight] = nn.Parameter(values, trainable)
            module._parameters[name] = floats[weight]
    for name in state.matrices:
        for key in _placeholders(module, name):
            _discard(module, key)
    if state.float_class is not None:
        _discard(module, "keeps_input_precision")
        _discard(module, "rounds_per_token")
        set_class(module, state.float_class)


def _loads_floats(
    module: nn.Module, state: QuantizedLayerState, entries: dict[str, Tensor], prefix: str
) -> bool:
    """Turn the module back to float if the state dict has it so, and return whether it did."""
    successors = {weight: _SUCCESSOR.get(weight) for weight in _weights_of(module).values()}
    floats: FloatWeights = {old: new for old, new in successors.items() if new is not None}
    given = [entries.get(prefix + name) for name in state.matrices]
    if not (floats or (state.takes_floats and all(map(_is_plain_float, given)))):
        return False
    # torch is iterating over the hooks, so they cannot be removed. Without a state they do nothing.
    _become_float(module, floats, trainable=True)
    for weight, successor in floats.items():
        _SUCCESSOR.set(weight, successor)
    return True


def _given_weights(
    module: nn.Module, state: QuantizedLayerState, entries: dict[str, Tensor], prefix: str
) -> dict[str, QuantizedWeight]:
    """Pop each pair of `packed` and `format` as a weight. A misfit raises `ValueError`."""
    weights = _weights_of(module)
    pairs = {n: [entries.pop(key, None) for key in state_keys(prefix + n)] for n in weights}
    given = _in_other_schemes(weights, state, entries, prefix)
    for name, (packed, format) in pairs.items():
        if packed is None and name not in given:
            continue
        own, bias = weights[name].to_local(), entries.get(f"{prefix}bias")
        try:
            if packed is not None:
                if prefix + name in entries:
                    raise ValueError(f"{prefix}{name} is there too: remove one")
                other = state.takes_other_scheme
                given[name] = stored_weight(packed, format, own, takes_other_scheme=other)
            own_bias = module._parameters.get("bias")
            if bias is not None and own_bias is not None and bias.shape != own_bias.shape:
                raise ValueError(f"bias is of shape {list(bias.shape)}, not {list(own_bias.shape)}")
        except ValueError as error:
            raise ValueError(f"{state_keys(prefix + name)[0]}: {error}") from None
    return given


def _in_other_schemes(
    weights: dict[str, QuantizedWeight],
    state: QuantizedLayerState,
    entries: dict[str, Tensor],
    prefix: str,
) -> dict[str, QuantizedWeight]:
    """The entries that are weights in another scheme, which `copy_` would round a second time."""
    taken = {}
    for name, weight in weights.items():
        if not isinstance(entry := entries.get(prefix + name), QuantizedWeight):
            continue
        own, given = weight.to_local(), entry.to_local()
        if has_codes(given) and given.shape == own.shape:
            other = state.takes_other_scheme
            if may_become(form_of(own), form_of(given), takes_other_scheme=other):
                taken[name] = from_matrix(given.matrix, own.dtype)
    return taken


def _is_plain_float(value: Tensor | None) -> bool:
    return value is not None and type(value) in (Tensor, nn.Parameter) and value.is_floating_point()
