"""Makes an `Accelerator` save a tensor-parallel model in the format of an unsharded one.

This uses Accelerate's own hooks. They are registered for one call at a time, so that they run after
the user's, and know whether that call writes safetensors. The saving rank gathers the optimizer's
state in host memory. A weight with act-order groups or fp32 int4 scales needs
`safe_serialization=False`.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from opdeck.nn.state_dict import state_keys, stored_entries
from opdeck.parallel.shards.state import group_of
from opdeck.parallel.training.full_state import full_state_dict, gathering_saved_state
from opdeck.quantization.weight import QuantizedWeight

from .replicas import REPLICAS

if TYPE_CHECKING:
    from accelerate import Accelerator


def get_state_dict(
    original: Callable[..., Mapping[str, object]],
    accelerator: "Accelerator",
    model: nn.Module,
    unwrap: bool = True,
) -> Mapping[str, object]:
    if REPLICAS.get(accelerator) is None or group_of(model) is None:
        return original(accelerator, model, unwrap)
    return full_state_dict(accelerator.unwrap_model(model) if unwrap else model)


def save_state(
    original: Callable[..., object],
    accelerator: "Accelerator",
    output_dir: str | None = None,
    safe_serialization: bool = True,
    **kwargs: Any,
) -> object:
    with contextlib.ExitStack() as hooks:
        if REPLICAS.get(accelerator) is not None:
            is_writer = accelerator.is_local_main_process
            for prepared in accelerator._optimizers:
                hooks.enter_context(gathering_saved_state(prepared.optimizer, is_writer=is_writer))
            if safe_serialization:
                hooks.enter_context(accelerator.register_save_state_pre_hook(_before_saving))
        return original(accelerator, output_dir, safe_serialization, **kwargs)


def load_state(
    original: Callable[..., None], accelerator: "Accelerator", *args: Any, **kwargs: Any
) -> None:
    if REPLICAS.get(accelerator) is None:
        return original(accelerator, *args, **kwargs)
    with accelerator.register_load_state_pre_hook(_before_loading):
        return original(accelerator, *args, **kwargs)


def _before_saving(models: list[nn.Module], states: list[dict[str, Tensor]], folder: str) -> None:
    """Prepares the state dicts for safetensors, which takes only plain tensors and no tied ones."""
    for model in filter(group_of, models):
        names = {name for name, _ in model.named_parameters()}
        for state in states:  # not by position, since a user's hook may have taken some out
            if names <= state.keys():
                for key in list(state):
                    state.update(_plain_entries(key, state.pop(key)))
                for key, _ in _ties(model):
                    state.pop(key, None)


def _plain_entries(key: str, value: Tensor) -> dict[str, Tensor]:
    if not isinstance(value, QuantizedWeight):
        return {key: value}
    if key in (entries := stored_entries(key, value)):
        raise ValueError(f"safetensors cannot hold {key}'s codes: pass safe_serialization=False")
    return entries


def _before_loading(models: list["nn.Module | _Loader"], folder: str) -> None:
    for number, model in enumerate(models):
        if isinstance(model, nn.Module) and group_of(model) is not None:
            models[number] = _Loader(model)


class _Loader:
    """Hides a model from safetensors' search for tied weights, which needs data pointers."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state: dict[str, Tensor], *args: Any, **kwargs: Any) -> object:
        ties = list(_ties(self._model))
        for later, first in ties:  # the file may hold a tied weight under any one of its keys
            if later in state:
                state.setdefault(first, state[later])
        for later, first in ties:
            if first in state:
                state.setdefault(later, state[first])
        return self._model.load_state_dict(state, *args, **kwargs)


def _ties(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Pairs each later key of a tied parameter with its first key."""
    firsts: dict[Tensor, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        key = state_keys(name)[0] if isinstance(parameter, QuantizedWeight) else name
        if (first := firsts.setdefault(parameter, key)) != key:
            yield key, first
