"""State dict hooks that name a module's quantized shards, and shard unsharded tensors on loading.

The plain shards in the state dicts of early releases load too.
"""

from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from opdeck._migrations.plain_shards import whole_from_plain_shard
from opdeck._utils.tensors import is_dtensor
from opdeck.nn.layers import takes_floats
from opdeck.nn.state_dict import state_keys, with_weights
from opdeck.parallel.pickling import TensorParallelPart
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.quantization.weight import QuantizedWeight, as_weight

from .spec import ShardSpec, take_shard
from .state import STATE, quantized_dim, update_state

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

StateDict = dict[str, Tensor]


def attach_state_dict_hooks(module: nn.Module, group: TensorParallelGroup) -> None:
    update_state(module, group)
    if _AfterSaving not in map(type, module._state_dict_hooks.values()):
        module._register_state_dict_hook(_AfterSaving())
        handle = module.register_load_state_dict_pre_hook(_BeforeLoading())
        # Other hooks must find this rank's tensors under their usual keys.
        module._load_state_dict_pre_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
    # torch.distributed.checkpoint looks keys up as attributes.
    for key, suffix in _suffixes(module).items():
        setattr(module, key + suffix, None)


def _suffixes(module: nn.Module) -> dict[str, str]:
    """The suffix of each key of a quantized shard: its ranges, as in `packed@0:64`.

    Such a shard is not a DTensor, so without a suffix a tool would take two ranks' shards for
    replicas of one tensor. These keys load only on the same ranks.
    """
    suffixes: dict[str, str] = {}
    if (state := STATE.get(module)) is not None:
        for name, spec in state.specs.items():
            if isinstance(module._parameters[name], QuantizedWeight):
                ranges = ",".join(f"{start}:{stop}" for start, stop in spec.held[state.group.rank])
                suffixes |= dict.fromkeys((name, *state_keys(name)), f"@{ranges}")
    return suffixes


class _AfterSaving(TensorParallelPart, kind="after saving"):
    def __call__(self, module: nn.Module, tensors: StateDict, prefix: str, *_: object) -> None:
        for key, suffix in _suffixes(module).items():
            if prefix + key in tensors:
                tensors[prefix + key + suffix] = tensors.pop(prefix + key)


class _BeforeLoading(TensorParallelPart, kind="before loading"):
    """Converts the module's entries into tensors that its parameters can copy."""

    def __call__(self, module: nn.Module, tensors: StateDict, prefix: str, *_: object) -> None:
        if (state := STATE.get(module)) is None:
            return
        for key, suffix in _suffixes(module).items():
            if prefix + key + suffix in tensors:
                tensors[prefix + key] = tensors.pop(prefix + key + suffix)
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            key, spec = prefix + name, state.specs.get(name)
            if isinstance(parameter, QuantizedWeight) and spec is not None:
                _take_quantized(module, parameter, tensors, key, spec, state.group.rank)
            elif is_dtensor(parameter) and isinstance(given := tensors.get(key), Tensor):
                tensors[key] = _placed_like(parameter, given, key, spec, state.group)


def _placed_like(
    parameter: "DTensor",
    given: Tensor,
    key: str,
    spec: ShardSpec | None,
    group: TensorParallelGroup,
) -> Tensor:
    """`given` as a DTensor like `parameter`. A wrong shape is left for torch to report."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    if isinstance(given, DTensor):
        is_sharded = not all(placement.is_replicate() for placement in given.placements)
        theirs, ours = (tuple(t.device_mesh.get_coordinate() or ()) for t in (given, parameter))
        if is_sharded and theirs != ours:
            raise ValueError(
                f"{key} is the shard of another rank, as after torch.save on that one alone. "
                "Save with save_pretrained or opdeck.parallel.save_checkpoint"
            )
        return given
    if spec is not None and given.shape != parameter.shape:
        given = whole_from_plain_shard(given, parameter, spec.dim, spec.wanted, group.process_group)
    if given.shape != parameter.shape:
        return given
    where = parameter.device_mesh, parameter.placements
    return distribute_tensor(given.detach(), *where, src_data_rank=None)


def _take_quantized(
    module: nn.Module,
    own: QuantizedWeight,
    tensors: StateDict,
    key: str,
    spec: ShardSpec,
    rank: int,
) -> None:
    keys = (key, *state_keys(key))
    try:
        given = with_weights({each: tensors[each] for each in keys if each in tensors}).get(key)
    except ValueError:  # the layer's own hook reports it
        return
    if given is None or given.dim() != own.dim():
        return
    if type(given) in (Tensor, nn.Parameter):
        if takes_floats(module) and given.shape[spec.dim] == spec.size:
            tensors[key] = take_shard(given, spec.dim, spec.held[rank])
        return
    dim = quantized_dim(module, spec)
    is_whole = type(given) is QuantizedWeight and given.shape[dim] == spec.size
    if is_whole and own.to_local().shape[dim] != spec.size:
        for each in keys:
            tensors.pop(each, None)
        with torch.no_grad():
            shard = cast(QuantizedWeight, take_shard(given, dim, spec.held[rank]))
            tensors[key] = own.with_local(cast(QuantizedWeight, as_weight(shard, own.dtype)))
