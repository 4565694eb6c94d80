"""The state dict of a split module: its quantized slices, and loading plain tensors into it."""

from typing import Any

import torch
from torch import Tensor, nn

from opdeck._utils.tensors import is_dtensor
from opdeck.nn.layers import takes_floats
from opdeck.nn.quantized_module import state_keys, with_weights
from opdeck.parallel.collectives.group import TensorParallelGroup
from opdeck.quantization.weight import QuantizedWeight, as_weight

from .spec import ShardSpec, length, shard_specs_of, take_shard

_HOOKS = "_opdeck_state"


def attach_state_hooks(module: nn.Module, team: TensorParallelGroup) -> None:
    if _HOOKS not in vars(module):
        hooks = vars(module)[_HOOKS] = _StateHooks(team)
        module._register_state_dict_hook(hooks.after_saving)
        module.register_load_state_dict_pre_hook(hooks.before_loading)
    for name, cut in shard_specs_of(module).items():
        # torch.distributed.checkpoint looks each key up as an attribute.
        if isinstance(module._parameters[name], QuantizedWeight):
            keys = (key + _suffix(cut, team) for key in (name, *state_keys(name)))
            vars(module).update(dict.fromkeys(keys))


def _suffix(cut: ShardSpec, team: TensorParallelGroup) -> str:
    return "@" + ",".join(f"{start}:{stop}" for start, stop in cut.held[team.rank])


class _StateHooks:
    """A quantized slice is no DTensor. Its keys end in its ranges, as in `packed@0:64`, so that no
    tool takes two ranks' slices for copies of one tensor."""

    def __init__(self, team: TensorParallelGroup) -> None:
        self.team = team

    def after_saving(self, module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for name, cut in shard_specs_of(module).items():
            if isinstance(module._parameters[name], QuantizedWeight):
                for key in (prefix + name, *state_keys(prefix + name)):
                    if key in state:
                        state[key + _suffix(cut, self.team)] = state.pop(key)

    def before_loading(
        self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
    ) -> None:
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            key, cut = prefix + name, shard_specs_of(module).get(name)
            if isinstance(parameter, QuantizedWeight) and cut is not None:
                self._quantized(module, name, state, key, cut)
            elif is_dtensor(parameter) and isinstance(given := state.get(key), Tensor):
                state[key] = self._like(key, parameter, given, cut)

    def _like(self, key: str, parameter: Any, given: Any, cut: ShardSpec | None) -> Tensor:
        """One of a shape that fits nothing is left for torch to report."""
        from torch.distributed.tensor import distribute_tensor

        if is_dtensor(given):
            is_split = not all(placement.is_replicate() for placement in given.placements)
            theirs, ours = (t.device_mesh.get_coordinate() for t in (given, parameter))
            if is_split and tuple(theirs or ()) != tuple(ours):
                raise ValueError(
                    f"{key} is the slice of another rank, as after torch.save on that one alone. "
                    "Save with save_pretrained or opdeck.parallel.save_checkpoint"
                )
            return given
        if cut is not None and given.shape != parameter.shape:
            shape = list(parameter.shape)
            shape[cut.dim] = length(cut.released[self.team.rank])
            if list(given.shape) == shape:
                given = self.team.whole(given.to(parameter.device), cut.dim, cut.released)
        if given.shape != parameter.shape:
            return given
        where = parameter.device_mesh, parameter.placements
        return distribute_tensor(given.detach(), *where, src_data_rank=None)

    def _quantized(self, module: Any, name: str, state: Any, key: str, cut: ShardSpec) -> None:
        keys, own = (key, *state_keys(key)), module._parameters[name]
        for each in keys:
            if each + _suffix(cut, self.team) in state:
                state[each] = state.pop(each + _suffix(cut, self.team))
        given: Any = with_weights({each: state[each] for each in keys if each in state}).get(key)
        if type(given) in (Tensor, nn.Parameter) and takes_floats(module):
            is_whole = given.dim() == own.dim() and given.shape[cut.dim] == cut.size
            state[key] = take_shard(given, cut.dim, cut.held[self.team.rank]) if is_whole else given
        dim = quantized_dim(module, cut)
        is_whole = isinstance(given, QuantizedWeight) and given.dim() == own.dim()
        if is_whole and given.shape[dim] == cut.size != own.shape[dim]:
            for each in keys:
                state.pop(each, None)
            with torch.no_grad():
                sliced: Any = take_shard(given, dim, cut.held[self.team.rank])
                state[key] = as_weight(sliced, own.dtype)


def quantized_dim(module: nn.Module, cut: ShardSpec) -> int:
    """A quantized weight has a row for each output, even where the float one was transposed."""
    return 1 - cut.dim if "nf" in vars(module) else cut.dim
