"""Turns a rank's plain slices into DTensors, which say how the model is split, and back."""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from opdeck._utils.tensors import is_dtensor
from opdeck._utils.torch_internals import local_tensor
from opdeck.parallel.collectives.group import TensorParallelGroup
from opdeck.parallel.collectives.initial_weights import take_the_first_ranks
from opdeck.parallel.layers.adapters import split_adapters
from opdeck.parallel.layers.linear import layer_hook
from opdeck.parallel.planning.modules import holders_of_parameters, set_size
from opdeck.quantization.weight import QuantizedWeight

from .local import Use, as_dtensor, set_use, unwrapped, uses_of
from .quantized import ShardedWeight, unwrap_methods, wrap_methods, wrapped
from .scope import SCOPE, Entrance, Scope
from .spec import CUTS, ShardSpec, chunks, each_its_own, length, shard_specs_of, take_shard
from .state_dict import attach_state_hooks

# On a split model, and on the whole models in it: the team, what tells it from others, its options.
SPLIT = "_opdeck_split"


def distribute(model: nn.Module, team: TensorParallelGroup | None = None, kept: Any = None) -> None:
    """Ends the work on a model that `shard_model` has split. `kept` are earlier DTensors."""
    is_new = team is None
    if team := team or group_of(model):
        if is_new:
            take_the_first_ranks(model, team)
        split_adapters(model, team)
        _place(model, team, {} if kept is None else kept)
        for module in model.modules():
            _add_scopes(module, team)
            if any(parameter is not None for parameter in module._parameters.values()):
                attach_state_hooks(module, team)


def group_of(model: nn.Module) -> Any:
    """The team of the first split module in it, or None."""
    for module in model.modules():
        if SPLIT in (own := vars(module)) or SCOPE in own:
            return own[SPLIT][0] if SPLIT in own else own[SCOPE].team
    return None


def _place(model: nn.Module, team: TensorParallelGroup, kept: Any) -> None:
    """A weight that is not in chunks changes ranks, so every rank must call it."""
    holders = holders_of_parameters(model)
    while holders:  # which drops each slice as soon as it is replaced
        parameter = next(iter(holders))
        places = holders.pop(parameter)
        is_plain = not (is_dtensor(parameter) or isinstance(parameter, QuantizedWeight))
        if is_plain and (parameter.is_floating_point() or parameter.is_complex()):
            placed = _placed(parameter, places, team)
            earlier = kept.get(parameter)
            if earlier is not None and _is_the_same(earlier, placed):
                placed = earlier.requires_grad_(parameter.requires_grad)  # an optimizer may hold it
            for module, name in places:
                module._parameters[name] = placed
        elif type(parameter) is QuantizedWeight and places[0][1] in shard_specs_of(places[0][0]):
            earlier = kept.get(parameter)
            wrapper = wrapped(parameter, *places[0], team) if earlier is None else earlier
            wrapper.follow_local()
            for module, name in places:
                module._parameters[name] = wrapper
                wrap_methods(module)


def _placed(
    parameter: Tensor, places: list[tuple[nn.Module, str]], team: TensorParallelGroup
) -> Any:
    module, name = places[0]
    cut, values = shard_specs_of(module).get(name), parameter.detach()
    if cut is not None and not cut.is_in_chunks:
        values = team.whole(values, cut.dim, cut.held)
        if _may_change_ranks(module):
            cut = cut._replace(held=each_its_own(chunks(cut.size, team.size)))
            values = take_shard(values, cut.dim, cut.held[team.rank])
            for holder, key in places:
                _hold(holder, key, cut, team)
        else:  # a small one, such as a table by head
            for holder, key in places:
                set_use(holder, key, Use(cut.dim, cut.held[team.rank]))
            cut = None
    where = () if cut is None else (cut.dim, cut.size)
    placed = nn.Parameter(as_dtensor(values, team.mesh, *where), parameter.requires_grad)
    vars(placed).update(vars(parameter))
    return placed


def _is_the_same(earlier: Any, placed: Any) -> bool:
    if (earlier.placements, earlier.dtype) != (placed.placements, placed.dtype) or earlier.is_meta:
        return False
    ours, theirs = local_tensor(earlier), local_tensor(placed)
    return ours.is_set_to(theirs) or torch.equal(ours, theirs)


def _may_change_ranks(module: nn.Module) -> bool:
    """Codes never do, and a bias stays with its weight."""
    is_quantized = any(isinstance(p, QuantizedWeight) for p in module._parameters.values())
    return layer_hook(module) is not None and not is_quantized


def _hold(module: nn.Module, name: str, cut: ShardSpec, team: TensorParallelGroup) -> None:
    is_first = not any(other.is_in_chunks for other in shard_specs_of(module).values())
    vars(module)[CUTS] = {**shard_specs_of(module), name: cut}
    if is_first:
        set_size(module, cut.dim if name != "bias" else None, length(cut.held[team.rank]))
        layer_hook(module).follow(module, cut)


def _after_loading(model: nn.Module, _: object) -> None:
    """A quantized layer becomes float for a state dict that has it so."""
    sliced = (
        module._parameters[name] for module in model.modules() for name in shard_specs_of(module)
    )
    if any(type(parameter) is nn.Parameter for parameter in sliced):
        with as_local_shards(model):
            pass


def _add_scopes(module: nn.Module, team: TensorParallelGroup) -> None:
    own, kind = vars(module), type(module)
    if SPLIT in own:
        for name in ("forward", "generate"):
            if callable(getattr(kind, name, None)):
                own[name] = Entrance(module, team, name)
                own[name].about, own[name].options = own[SPLIT][1:]
        own[SCOPE] = own["forward"]
        if _after_loading not in module._load_state_dict_post_hooks.values():
            module.register_load_state_dict_post_hook(_after_loading)
    elif shard_specs_of(module) or (
        kind.forward is not nn.Module.forward and next(module.parameters(), None) is not None
    ):
        own[SCOPE] = own["forward"] = Scope(module, team)


@contextlib.contextmanager
def as_local_shards(model: nn.Module) -> Iterator[None]:
    """For changing a model that may be split: its parameters are plain, and it has no scopes.

    The caller puts the model back if the block fails.
    """
    kept: Any = WeakIdKeyDictionary()  # so that quantizing frees each float weight in its turn
    if (team := group_of(model)) is not None:
        for module in model.modules():
            _remove_scopes(module)
            unwrap_methods(module)
        for parameter, places in holders_of_parameters(model).items():
            if is_dtensor(parameter):
                kept[plain := _plain(parameter, places, team)] = parameter
                for module, name in places:
                    module._parameters[name] = plain
            elif isinstance(parameter, ShardedWeight):
                kept[plain := cast(nn.Parameter, parameter.local)] = parameter
                for module, name in places:
                    module._parameters[name] = plain
    yield
    distribute(model, team, kept)


@contextlib.contextmanager
def adding_parameters(model: nn.Module) -> Iterator[None]:
    """Like `as_local_shards`. Whole parameters that the block adds take the first rank's values."""
    team = group_of(model)
    with as_local_shards(model):
        known = set(model.parameters())
        yield
        for parameter, ((module, name), *_) in holders_of_parameters(model).items():
            if not (parameter in known or parameter.is_meta or name in shard_specs_of(module)):
                dist.broadcast(parameter.detach(), group=team.group, group_src=0)


def _remove_scopes(module: nn.Module) -> None:
    own = vars(module)
    if own.pop(SCOPE, own.get("forward")) is not own.get("forward"):
        raise ValueError(
            f"cannot change this split model: the forward of its {type(module).__name__} has been "
            "wrapped since the split"
        )
    for name in ("forward", "generate"):
        if isinstance(scope := own.get(name), Scope):
            own[name] = scope.inner
            if scope.inner is None:
                del own[name]


@torch.no_grad()
def _plain(
    parameter: Any, places: list[tuple[nn.Module, str]], team: TensorParallelGroup
) -> nn.Parameter:
    if parameter.device_mesh != team.mesh:
        raise ValueError("cannot change this split model: FSDP has sharded it since the split")
    values = unwrapped(parameter)
    for module, name in places:
        use = uses_of(module).get(name)
        if use is not None and use.ranges:
            values = take_shard(unwrapped(parameter), use.dim, use.ranges)
            set_use(module, name, None)
    return nn.Parameter(values, parameter.requires_grad)
