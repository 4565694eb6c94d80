"""Turns a rank's plain shards into DTensors and adds the modules' scopes, and undoes both."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from opdeck._utils.objects.methods import has_own_method, own_method, set_method
from opdeck._utils.tensors import is_dtensor
from opdeck._utils.torch_internals import local_tensor
from opdeck.parallel.agreement.weights import broadcast_replicated
from opdeck.parallel.extension import EXTENSIONS
from opdeck.parallel.pickling import TensorParallelPart
from opdeck.parallel.planning.modules import holders_of_parameters, set_size
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.shards.gathered_weight import gather_whole
from opdeck.parallel.shards.local import as_dtensor, unwrap_dtensor
from opdeck.parallel.shards.partial_use import PartialUse
from opdeck.parallel.shards.quantized import ShardedWeight, wrap_shard
from opdeck.parallel.shards.spec import ShardSpec, chunks, length, one_range_per_rank, take_shard
from opdeck.parallel.shards.state import (
    STATE,
    CallState,
    ModelInfo,
    layer_of,
    partial_uses_of,
    set_partial_use,
    set_shard_spec,
    shard_specs_of,
    update_state,
)
from opdeck.parallel.shards.state_dict import attach_state_dict_hooks
from opdeck.quantization.weight import QuantizedWeight

from .model_scope import ModelScope
from .scope import Scope
from .swaps import shard_paths_of

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Holders = list[tuple[nn.Module, str]]  # where a parameter is held: more than one if it is tied

_METHODS = ("forward", "generate")


def mark_models(
    root: nn.Module,
    group: TensorParallelGroup,
    digest: int,
    sequence_parallel: bool = False,
    loss_parallel: bool = False,
) -> None:
    """Marks the root and the models inside it as the modules whose calls the ranks compare."""
    for path, module in root.named_modules():
        label = f"{path or type(root).__name__} ({digest:08x})"
        if module is root:
            update_state(module, group, model=ModelInfo(label, sequence_parallel, loss_parallel))
        elif any(extension.is_model(module) for extension in EXTENSIONS):
            update_state(module, group, model=ModelInfo(label))
        else:
            continue
        for extension in EXTENSIONS:
            extension.adapt(module)


def distribute(model: nn.Module) -> None:
    """Makes a model that `shard_model` has sharded ready for use. Every rank must call it."""
    if (group := _outer_group(model)) is not None:
        broadcast_replicated(model, group)
        place(model, group, WeakIdKeyDictionary())


@contextlib.contextmanager
def as_local_shards(model: nn.Module) -> Iterator[None]:
    """A block in which a model may be sharded, or a sharded model may be changed.

    Inside it the parameters are plain tensors and the modules have no scopes. If the block raises,
    the caller must restore the model.
    """
    if (group := _outer_group(model)) is None:
        yield
        distribute(model)
        return
    for module in model.modules():
        _remove_scopes(module)
    earlier = WeakIdKeyDictionary()  # weak, so that quantizing can free each float weight
    for parameter, places in holders_of_parameters(model).items():
        if is_dtensor(parameter):
            plain = _as_plain(parameter, places, group)
            earlier[plain] = parameter
            _put(plain, places)
        elif isinstance(parameter, ShardedWeight):
            earlier[parameter.local] = parameter
            _put(parameter.local, places)
    yield
    place(model, group, earlier)


@contextlib.contextmanager
def adding_parameters(model: nn.Module, group: TensorParallelGroup) -> Iterator[None]:
    """Like `as_local_shards`. Unsharded parameters that the block adds take rank 0's values."""
    with as_local_shards(model):
        known = set(model.parameters())
        yield
        for parameter, ((module, name), *_) in holders_of_parameters(model).items():
            if not (parameter in known or parameter.is_meta or name in shard_specs_of(module)):
                dist.broadcast(parameter.detach(), group=group.process_group, group_src=0)


def place(model: nn.Module, group: TensorParallelGroup, earlier: WeakIdKeyDictionary) -> None:
    """Wraps each plain parameter in a DTensor or a `ShardedWeight`, and adds the scopes.

    `earlier` maps plain shards to their previous wrappers. Those are reused where nothing has
    changed, since an optimizer may hold them.
    """
    for extension in EXTENSIONS:
        extension.shard_adapters(model, group)
    holders = holders_of_parameters(model)
    while holders:  # popping frees each plain shard as soon as it is replaced
        parameter = next(iter(holders))
        places = holders.pop(parameter)
        if isinstance(parameter, QuantizedWeight):
            module, name = places[0]
            if not isinstance(parameter, ShardedWeight) and name in shard_specs_of(module):
                place_quantized(parameter, places, group, earlier.get(parameter))
        elif not is_dtensor(parameter) and (
            parameter.is_floating_point() or parameter.is_complex()
        ):
            placed, before = _as_dtensor(parameter, places, group), earlier.get(parameter)
            if before is not None and _is_the_same(before, placed):
                placed = before.requires_grad_(parameter.requires_grad)
            _put(placed, places)
    for module in model.modules():
        add_scopes(module, group)


def place_quantized(
    shard: QuantizedWeight,
    places: Holders,
    group: TensorParallelGroup,
    earlier: ShardedWeight | None,
) -> ShardedWeight:
    wrapper = wrap_shard(shard, *places[0], group) if earlier is None else earlier
    wrapper.follow_local()
    _put(wrapper, places)
    return wrapper


def add_scopes(module: nn.Module, group: TensorParallelGroup) -> None:
    """Adds the module's scopes and state dict hooks. Its parameters must be wrapped already."""
    state, kind = STATE.get(module), type(module)
    has_code = kind.forward is not nn.Module.forward and next(module.parameters(), None) is not None
    is_model = state is not None and state.model is not None
    if is_model or has_code or shard_specs_of(module):
        update_state(module, group, shard_paths=shard_paths_of(module), call=CallState())
        scope, names = (ModelScope, _METHODS) if is_model else (Scope, ("forward",))
        for name in names:
            if callable(getattr(kind, name, None)):
                set_method(scope(module, name, own_method(module, name), group))
    hooks = module._load_state_dict_post_hooks.values()
    if is_model and not any(isinstance(hook, _PlaceAfterLoading) for hook in hooks):
        module.register_load_state_dict_post_hook(_PlaceAfterLoading())
    if any(parameter is not None for parameter in module._parameters.values()):
        attach_state_dict_hooks(module, group)


def _remove_scopes(module: nn.Module) -> None:
    if (state := STATE.get(module)) is None or state.shard_paths is None:
        return
    if not isinstance(module.forward, Scope):
        raise ValueError(
            "cannot change this tensor-parallel model: the forward of its "
            f"{type(module).__name__} has been wrapped since it was sharded"
        )
    update_state(module, state.group, shard_paths=None, call=CallState())
    for name in _METHODS:
        if has_own_method(module, name) and isinstance(scope := getattr(module, name), Scope):
            delattr(module, name)
            if scope.inner is not None:
                setattr(module, name, scope.inner)


class _PlaceAfterLoading(TensorParallelPart, kind="place after loading"):
    """Wraps the plain shard that is left when a state dict turns a quantized layer into floats."""

    def __call__(self, model: nn.Module, incompatible_keys: object) -> None:
        shards = (m._parameters[name] for m in model.modules() for name in shard_specs_of(m))
        if any(type(shard) is nn.Parameter for shard in shards):
            with as_local_shards(model):  # leaving the block wraps every plain shard
                pass


def _outer_group(model: nn.Module) -> TensorParallelGroup | None:
    """None for a submodule inside an enclosing `as_local_shards`, which will wrap it."""
    for state in filter(None, map(STATE.get, model.modules())):
        if state.model is not None or state.shard_paths is not None:
            return state.group
    return None


def _put(parameter: Tensor, places: Holders) -> None:
    for module, name in places:
        module._parameters[name] = cast(nn.Parameter, parameter)


def _as_dtensor(parameter: Tensor, places: Holders, group: TensorParallelGroup) -> "DTensor":
    """A collective, because a weight that is not yet in DTensor's chunks is redistributed."""
    module, name = places[0]
    spec, values = shard_specs_of(module).get(name), parameter.detach()
    if spec is not None and not spec.is_in_chunks:
        values = gather_whole(values, spec.dim, spec.held, group)
        if _can_reshard(module):
            spec = replace(spec, held=one_range_per_rank(chunks(spec.size, group.size)))
            values = take_shard(values, spec.dim, spec.held[group.rank])
            for holder, key in places:
                _store_in_chunks(holder, key, spec, group)
        else:  # a small parameter, such as a per-head bias, is replicated
            for holder, key in places:
                set_partial_use(holder, key, PartialUse(spec.dim, spec.held[group.rank]), group)
            spec = None
    where = () if spec is None else (spec.dim, spec.size)
    placed = nn.Parameter(as_dtensor(values, group.mesh, *where), parameter.requires_grad)
    vars(placed).update(vars(parameter))
    return cast("DTensor", placed)


@torch.no_grad()
def _as_plain(parameter: "DTensor", places: Holders, group: TensorParallelGroup) -> nn.Parameter:
    if parameter.device_mesh != group.mesh:
        raise ValueError("cannot change this tensor-parallel model: FSDP has sharded it further")
    values = unwrap_dtensor(parameter)
    for module, name in places:
        use = partial_uses_of(module).get(name)
        if use is not None and use.ranges:
            values = take_shard(unwrap_dtensor(parameter), use.dim, use.ranges)
            set_partial_use(module, name, None, group)
    return nn.Parameter(values, parameter.requires_grad)


def _is_the_same(earlier: "DTensor", placed: "DTensor") -> bool:
    if (earlier.placements, earlier.dtype) != (placed.placements, placed.dtype) or earlier.is_meta:
        return False
    ours, theirs = local_tensor(earlier), local_tensor(placed)
    return ours.is_set_to(theirs) or torch.equal(ours, theirs)


def _can_reshard(module: nn.Module) -> bool:
    """Whether its parameters may move into chunks. A quantized weight and its bias may not."""
    is_quantized = any(isinstance(p, QuantizedWeight) for p in module._parameters.values())
    return layer_of(module) is not None and not is_quantized


def _store_in_chunks(
    module: nn.Module, name: str, spec: ShardSpec, group: TensorParallelGroup
) -> None:
    is_first = not any(other.is_in_chunks for other in shard_specs_of(module).values())
    set_shard_spec(module, name, spec, group)
    if is_first and (layer := layer_of(module)) is not None:
        set_size(module, spec.dim if name != "bias" else None, length(spec.held[group.rank]))
        layer.follow(module, spec)
