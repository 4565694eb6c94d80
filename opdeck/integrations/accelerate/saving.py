"""Accelerate's hooks that store a tensor-parallel model as it stores the whole one."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from opdeck.integrations.wrapping import group_of


def prepare_to_save(models: list[nn.Module], states: list[dict[str, Any]], folder: str) -> None:
    """safetensors holds plain tensors, and a tied one once."""
    for model in filter(group_of, models):
        names = {name for name, _ in model.named_parameters()}
        for state in states:  # not by position, since a user's hook may have taken some out
            if names <= state.keys():
                for key in list(state):
                    state.update(_plain_entries(key, state.pop(key)))
                for key, _ in _ties(model):
                    state.pop(key, None)


def _plain_entries(key: str, value: Tensor) -> dict[str, Tensor]:
    """A quantized weight's are those of a layer's state dict."""
    from opdeck.nn import QuantizedWeight
    from opdeck.nn.quantized_module import QuantizedModule, state_keys

    if not isinstance(value, QuantizedWeight):
        return {key: value}
    holder = QuantizedModule()
    holder.weight = nn.Parameter(value)
    if "weight" in (stored := holder.state_dict()):
        raise ValueError(f"safetensors cannot hold {key}'s codes: pass safe_serialization=False")
    return dict(zip(state_keys(key), (stored["packed"], stored["format"]), strict=True))


def prepare_to_load(models: list[Any], folder: str) -> None:
    models[:] = [model if group_of(model) is None else _Loader(model) for model in models]


class _Loader:
    """safetensors would look for ties by the addresses of a model's tensors. DTensors have none."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        ties = list(_ties(self._model))
        for key, other in (*(pair[::-1] for pair in ties), *ties):
            if other in state:
                state.setdefault(key, state[other])
        return self._model.load_state_dict(state, *args, **kwargs)


def _ties(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Each later key of a tied parameter, with its first."""
    from opdeck.nn import QuantizedWeight
    from opdeck.nn.quantized_module import state_keys

    firsts: dict[Tensor, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        key = state_keys(name)[0] if isinstance(parameter, QuantizedWeight) else name
        if (first := firsts.setdefault(parameter, key)) != key:
            yield key, first
