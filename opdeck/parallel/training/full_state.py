"""Gathers a model's or an optimizer's state into unsharded tensors. Every rank must take part."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from opdeck._utils.tensors import is_dtensor
from opdeck._utils.torch_internals import tree_map_only
from opdeck.nn.layers import was_transposed
from opdeck.nn.state_dict import with_weights
from opdeck.parallel.shards.quantized import local_shard
from opdeck.parallel.shards.spec import join
from opdeck.parallel.shards.state import group_of, quantized_dim, shard_specs_of
from opdeck.quantization.weight import QuantizedWeight, as_weight


class FullState:
    """Gathers the entries of a state dict one at a time. A quantized weight is one entry."""

    def __init__(self, model: nn.Module, state: Mapping[str, Tensor] | None = None) -> None:
        self._model, self._group = model, group_of(model)
        given = model.state_dict() if state is None else state
        # The keys of a quantized shard end in its ranges, as in `packed@0:64`.
        self.own = with_weights({key.partition("@")[0]: value for key, value in given.items()})

    def __getitem__(self, key: str) -> Tensor:
        value = local_shard(self.own[key])
        if isinstance(value, QuantizedWeight):
            return self._gather_quantized(key, value)
        return _gather(value)

    def _gather_quantized(self, key: str, shard: QuantizedWeight) -> Tensor:
        path, _, name = key.rpartition(".")
        module = self._model.get_submodule(path)
        if self._group is None or (spec := shard_specs_of(module).get(name)) is None:
            return shard
        dim = quantized_dim(module, spec)
        if shard.shape[dim] == spec.size:
            return shard
        joined = join(self._group.exchange_objects(shard.cpu()), dim, spec.held)
        if isinstance(joined, QuantizedWeight):
            joined = as_weight(joined, shard.dtype)
        if isinstance(joined, QuantizedWeight):
            return joined
        floats = joined.to(module.get_parameter(name).dtype)  # the shards' groups do not line up
        return floats.mT.contiguous() if was_transposed(module) else floats


def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    state = FullState(model)
    return {key: state[key] for key in state.own}


@contextlib.contextmanager
def gathering_saved_state(optimizer: Optimizer, *, is_writer: bool) -> Iterator[None]:
    """Makes `optimizer.state_dict()` gather its tensors. Only the writer keeps them, on the CPU."""

    def gather(tensor: Tensor) -> Tensor | None:
        whole = _gather(tensor)
        return whole if is_writer else None

    with optimizer.register_state_dict_post_hook(
        lambda _, state: tree_map_only(Tensor, gather, state)
    ):
        yield


def shard_loaded_state(optimizer: Optimizer, state: StateDict) -> StateDict:
    """A hook for `load_state_dict`, which shards whole tensors like their parameters."""
    numbers = (number for group in state["param_groups"] for number in group["params"])
    own = (parameter for group in optimizer.param_groups for parameter in group["params"])
    parameters = dict(zip(numbers, own, strict=False))
    sharded = {
        number: {name: _sharded_like(parameters[number], value) for name, value in entry.items()}
        for number, entry in state["state"].items()
        if number in parameters
    }
    return {**state, "state": {**state["state"], **sharded}}


@torch.no_grad()
def _gather(tensor: Tensor) -> Tensor:
    """A DTensor's values, on the CPU. Anything else stays as it is."""
    return tensor.full_tensor().cpu() if is_dtensor(tensor) else tensor


def _sharded_like(parameter: Tensor, value: object) -> object:
    from torch.distributed.tensor import distribute_tensor

    if type(value) is not Tensor or value.shape != parameter.shape or not value.dim():
        return value
    if not is_dtensor(parameter):
        return value
    return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
