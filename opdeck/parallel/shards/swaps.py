"""What a module's table of parameters holds during a call, in the place of DTensors.

A replicated parameter is its plain local tensor. A sharded one is a `WholeWeight`, and its shard is
kept aside for the layer's own `forward`.
"""

import sys
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from opdeck._utils.torch_internals import local_tensor
from opdeck.parallel.collectives.group import TensorParallelGroup
from opdeck.parallel.layers.linear import layer_hook

from .gathered_weight import ShardSpec, WholeWeight
from .local import USES, unwrapped
from .quantized import ShardedWeight
from .spec import CUTS, chunks, each_its_own, shard_specs_of

Swap = tuple[dict[str, Any], str, Any, Any]  # a table, a name, what it had and what it has
Tied = dict[tuple[int, bool], WholeWeight]  # by a DTensor's id, and whether it has a gradient


class Shards:
    """One module's sharded float parameters."""

    def __init__(self) -> None:
        self._current: dict[str, Any] = {}  # during a call
        self._wholes: dict[str, WholeWeight] = {}  # kept, since a graph knows a weight by identity

    def hide(
        self, module: nn.Module, name: str, shard: Tensor, team: TensorParallelGroup, tied: Tied
    ) -> tuple[Swap, Swap]:
        """`shard` may still be the DTensor. `tied` has the stand-ins made for this call."""
        table: dict[str, Any] = module._parameters
        parameter, wholes = table[name], self._wholes
        if name not in wholes or wholes[name].local() is not local_tensor(parameter):
            wholes[name] = tied.setdefault((id(parameter), False), self._new(module, name, team))
        shown = wholes[name]
        if shard.requires_grad and torch.is_grad_enabled():
            if (key := (id(parameter), True)) not in tied:
                tied[key] = shown.with_gradient(shard)
            shown = tied[key]
        table[name], self._current[name] = shown, shard
        return (table, name, parameter, shown), (self._current, name, None, shard)

    def show(self, module: nn.Module, team: TensorParallelGroup) -> list[Swap]:
        table: dict[str, Any] = module._parameters
        swaps = []
        for name in module.__dict__[CUTS]:
            held: Any = table.get(name)
            if type(held) is WholeWeight:
                if type(shard := self._current[name]) is not Tensor:
                    shard = unwrapped(shard)
            elif type(held) is ShardedWeight:
                shard = held.local
            elif type(held) is dtensor_class():  # a compiled call makes no stand-ins
                shard = local_of(module, name, held, team)
            else:
                continue
            swaps.append((table, name, held, shard))
            table[name] = shard
        return swaps

    def _new(self, module: nn.Module, name: str, team: TensorParallelGroup) -> WholeWeight:
        parameter: Any = module._parameters[name]
        if (cut := shard_specs_of(module).get(name)) is not None:
            stands_alone = getattr(layer_hook(module), "stands_alone", False)
            spec = ShardSpec(team, cut.dim, cut.held, stands_alone)
        else:  # it was tied or moved here after the split, so its layer's code expects the whole
            dim = parameter.placements[0].dim
            held = each_its_own(chunks(parameter.shape[dim], team.size))
            spec = ShardSpec(team, dim, held, stands_alone=False)
        local = weakref.ref(local_tensor(parameter))
        with torch.inference_mode(False):  # it outlives the caller's mode
            return WholeWeight(parameter, spec, local, partial(self._current.get, name))


def dtensor_class() -> Any:
    return sys.modules["torch.distributed.tensor"].DTensor


def local_of(module: nn.Module, name: str, parameter: Tensor, team: TensorParallelGroup) -> Tensor:
    local, uses = unwrapped(parameter), module.__dict__.get(USES)
    return uses[name](local, team) if uses and name in uses else local


def swap_in(module: nn.Module, originals: dict[str, Any], team: TensorParallelGroup) -> list[Swap]:
    """The local tensors of those DTensors."""
    table: dict[str, Any] = module._parameters
    swaps = []
    for name, parameter in originals.items():
        local = local_of(module, name, parameter, team)
        swaps.append((table, name, table[name], local))
        table[name] = local
    return swaps


def restore(swaps: list[Swap]) -> None:
    for table, name, before, local in swaps:
        if table.get(name) is local:  # or FSDP, for one, has put its own there
            table[name] = before
