"""A split model's tensors and its optimizer's state, whole. Every rank must take part."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from opdeck._utils.tensors import is_dtensor
from opdeck._utils.torch_internals import tree_map_only
from opdeck.nn.quantized_module import with_weights
from opdeck.parallel.shards.placement import group_of
from opdeck.parallel.shards.quantized import local_shard
from opdeck.parallel.shards.spec import join, shard_specs_of
from opdeck.parallel.shards.state_dict import quantized_dim
from opdeck.quantization.weight import QuantizedWeight, as_weight


class FullState:
    """Gathers the entries of a state dict one at a time. A quantized weight is one entry."""

    def __init__(self, model: nn.Module, state: dict[str, Any] | None = None) -> None:
        self._model, self._team = model, group_of(model)
        given = model.state_dict() if state is None else state
        self.own = with_weights({key.partition("@")[0]: value for key, value in given.items()})

    def __getitem__(self, key: str) -> Any:
        value = local_shard(self.own[key])
        if is_dtensor(value):
            return whole(value)
        if not isinstance(value, QuantizedWeight):
            return value
        path, _, name = key.rpartition(".")
        module = self._model.get_submodule(path)
        cut, dim = shard_specs_of(module).get(name), 0
        if cut is None or value.shape[dim := quantized_dim(module, cut)] == cut.size:
            return value
        joined = join(self._team.exchange_objects(value.cpu()), dim, cut.held)
        joined = as_weight(joined, value.dtype) if isinstance(joined, QuantizedWeight) else joined
        if isinstance(joined, QuantizedWeight):
            return joined
        floats = joined.to(module.get_parameter(name).dtype)  # their groups do not line up
        is_transposed = "nf" in vars(module) or vars(module).get("_was_transposed")
        return floats.mT.contiguous() if is_transposed else floats


def whole(tensor: Any) -> Tensor:
    """On the CPU."""
    with torch.no_grad():
        return tensor.full_tensor().cpu()


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    state = FullState(model)
    return {key: state[key] for key in state.own}


@contextlib.contextmanager
def giving_full_state(optimizer: torch.optim.Optimizer, *, keeps: bool) -> Iterator[None]:
    """Its `state_dict` gathers. A rank that `keeps` nothing only takes part."""

    def gathered(tensor: Tensor) -> Tensor | None:
        values = whole(tensor) if is_dtensor(tensor) else tensor
        return values if keeps else None

    with optimizer.register_state_dict_post_hook(
        lambda _, state: tree_map_only(Tensor, gathered, state)
    ):
        yield


def taking_full_state(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """A hook for `load_state_dict`, which cuts whole tensors as their parameters are cut."""
    from torch.distributed.tensor import distribute_tensor

    def like(parameter: Any, value: Any) -> Any:
        is_whole = type(value) is Tensor and value.shape == parameter.shape and value.dim()
        if not (is_whole and is_dtensor(parameter)):
            return value
        where = parameter.device_mesh, parameter.placements
        return distribute_tensor(value, *where, src_data_rank=None)

    numbers = (number for group in state["param_groups"] for number in group["params"])
    own = (parameter for group in optimizer.param_groups for parameter in group["params"])
    parameters = dict(zip(numbers, own, strict=False))
    cut = {
        number: {name: like(parameters[number], value) for name, value in entry.items()}
        for number, entry in state["state"].items()
        if number in parameters
    }
    return {**state, "state": {**state["state"], **cut}}
