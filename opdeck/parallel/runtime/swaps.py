"""Swaps the DTensors in modules' `_parameters` for other tensors during a call.

A replicated parameter becomes its plain local tensor. A sharded one becomes a `WholeWeight`, and
its shard is swapped in only while the layer's own `forward` runs.
"""

import sys
import weakref
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from opdeck._utils.torch_internals import local_tensor
from opdeck.parallel.layers.linear import RowParallelLinear
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.shards.gathered_weight import Gatherer, WholeWeight
from opdeck.parallel.shards.local import unwrap_dtensor
from opdeck.parallel.shards.quantized import ShardedWeight
from opdeck.parallel.shards.spec import chunks, one_range_per_rank
from opdeck.parallel.shards.state import (
    STATE,
    CallState,
    ModuleState,
    is_standalone,
    layer_of,
    shard_specs_of,
)

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Table = dict[str, Any]  # a module's `_parameters`, which torch types as holding only parameters
Swap = tuple[Table, str, Tensor | None, Tensor]  # a table, a name, the old and the new value
_Tied = dict[tuple[int, bool], WholeWeight]  # by a DTensor's id, and whether it has a gradient


def swap_subtree(
    root: nn.Module, group: TensorParallelGroup, covered: list[CallState] | None
) -> list[Swap]:
    """Swaps every DTensor under `root`, and returns the swaps for `restore`.

    The call states of the modules that it has fully swapped are appended to `covered`. That is None
    in a compiled call, where a sharded weight stays a DTensor outside its layer. Every forward pass
    runs this loop, which is why it avoids function calls.
    """
    kind, mesh, attribute = _dtensor_class(), group.mesh, STATE.attribute
    swaps: list[Swap] = []
    tied: _Tied = {}
    is_plain = covered is not None and not torch.is_grad_enabled()
    found, modules, is_complete = [], [root], True
    for module in modules:
        own, placed, originals = module.__dict__, [], {}
        if children := own["_modules"]:
            modules += [child for child in children.values() if child is not None]
        table, state = own["_parameters"], own.get(attribute)
        for name, parameter in table.items():
            if type(parameter) is kind:
                if (its := parameter.device_mesh) is mesh or its == mesh:
                    placed.append((name, parameter))
                else:  # FSDP gathers it when its own block is called
                    is_complete = False
        # Only a module with a scope can swap its shards back in.
        call = None if state is None or state.shard_paths is None else state.call
        specs = () if state is None else state.specs
        shard_paths = () if state is None else state.shard_paths
        is_used_whole = state is None or not state.partial_uses
        for name, parameter in placed:
            if name in specs:
                is_sharded = call is not None
            else:
                is_sharded = not parameter.placements[0].is_replicate()
            if is_sharded and covered is None:
                continue
            if is_plain and is_used_whole:
                local = local_tensor(parameter)
            elif is_sharded and is_used_whole and not group.has_compiled_parts:
                local = parameter  # its layer unwraps it
            else:
                local = _local_of(state, name, parameter)
            if is_sharded:
                swaps += _swap_in_placeholder(module, name, local, group, call or CallState(), tied)
            else:
                table[name] = local
                swaps.append((table, name, parameter, local))
            if not is_sharded or (name in specs and "" in shard_paths):
                originals[name] = parameter
        if covered is not None and call is not None and call.thread is None:
            found.append((call, originals, not children))
    for call, originals, is_leaf in found:
        if covered is not None and (is_complete or (originals and is_leaf)):
            call.thread, call.originals = get_ident(), originals
            covered.append(call)
    return swaps


def swap_in_locals(module: nn.Module, state: ModuleState) -> list[Swap]:
    """Swaps in newly made local tensors of the module's DTensors.

    Autograd runs the newest nodes first. With these, a gradient reaches `.grad` right after its
    layer's backward, and not at the end of the whole backward pass.
    """
    table: Table = module._parameters
    swaps: list[Swap] = []
    for name, parameter in state.call.originals.items():
        local = _local_of(state, name, parameter)
        swaps.append((table, name, table[name], local))
        table[name] = local
    return swaps


def swap_in_shards(module: nn.Module, state: ModuleState) -> list[Swap]:
    """Swaps in the module's own shards."""
    table: Table = module._parameters
    swaps: list[Swap] = []
    for name in state.specs:
        held = table.get(name)
        if type(held) is WholeWeight:
            if type(shard := state.call.shards[name]) is not Tensor:
                shard = unwrap_dtensor(shard)
        elif type(held) is ShardedWeight:
            shard = held.local
        elif type(held) is _dtensor_class():  # a compiled call makes no `WholeWeight`
            shard = _local_of(state, name, held)
        else:
            continue
        swaps.append((table, name, held, shard))
        table[name] = shard
    return swaps


def restore(swaps: list[Swap]) -> None:
    for table, name, before, local in swaps:
        if table.get(name) is local:  # otherwise other code, such as FSDP, has replaced it
            table[name] = before


def shard_paths_of(module: nn.Module) -> tuple[str, ...]:
    """The paths of the modules whose shards this module's `forward` may read.

    They are the module itself, as "", and the holders of per-head parameters that it uses, such as
    T5's position bias.
    """

    def has_row(part: nn.Module) -> bool:
        return any(isinstance(layer_of(layer), RowParallelLinear) for layer in part.modules())

    parts = dict(module.named_modules())
    of_layers = {id(p) for part in parts.values() if layer_of(part) for p in part.parameters()}

    def is_read(path: str, part: nn.Module) -> bool:
        if layer_of(part) is not None:
            return not path
        # A parameter that is only tied to a layer's, like BERT's output bias, is not per head.
        if all(id(part._parameters[name]) in of_layers for name in shard_specs_of(part)):
            return False
        child = module.get_submodule(path.partition(".")[0])
        return not path or (has_row(module) and not has_row(child))

    return tuple(
        path for path, part in parts.items() if shard_specs_of(part) and is_read(path, part)
    )


def _swap_in_placeholder(
    module: nn.Module,
    name: str,
    shard: Tensor,
    group: TensorParallelGroup,
    call: CallState,
    tied: _Tied,
) -> tuple[Swap, Swap]:
    """Swaps in a `WholeWeight`, and keeps `shard`, which may still be the DTensor, in `call`.

    `tied` collects the whole weights made for this call, so that tied parameters stay one object.
    """
    table: Table = module._parameters
    parameter, wholes = table[name], call.wholes
    if name not in wholes or wholes[name].local() is not local_tensor(parameter):
        whole = _whole_weight(module, name, parameter, group, call)
        wholes[name] = tied.setdefault((id(parameter), False), whole)
    shown = wholes[name]
    if shard.requires_grad and torch.is_grad_enabled():
        if (key := (id(parameter), True)) not in tied:
            tied[key] = shown.with_gradient(shard)
        shown = tied[key]
    table[name], call.shards[name] = shown, shard
    return (table, name, parameter, shown), (call.shards, name, None, shard)


def _whole_weight(
    module: nn.Module, name: str, parameter: "DTensor", group: TensorParallelGroup, call: CallState
) -> WholeWeight:
    if (spec := shard_specs_of(module).get(name)) is not None:
        gatherer = Gatherer(group, spec.dim, spec.held, is_standalone(module))
    else:  # it was tied or moved here after sharding, so its layer's code expects the whole
        dim = parameter.placements[0].dim  # type: ignore[attr-defined]
        held = one_range_per_rank(chunks(parameter.shape[dim], group.size))
        gatherer = Gatherer(group, dim, held, is_standalone=False)
    local = weakref.ref(local_tensor(parameter))
    with torch.inference_mode(False):  # it outlives the caller's mode
        return WholeWeight(parameter, gatherer, local, partial(call.shards.get, name))


def _local_of(state: ModuleState | None, name: str, parameter: Tensor) -> Tensor:
    local = unwrap_dtensor(parameter)
    if state is None or name not in state.partial_uses:
        return local
    return state.partial_uses[name](local, state.group)


def _dtensor_class() -> "type[DTensor]":
    """DTensor is slow to import, and a model that has DTensors has already imported it."""
    return sys.modules["torch.distributed.tensor"].DTensor
