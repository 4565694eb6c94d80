"""Turns the tensor-parallel models that releases bcdf629 and 47f9230 pickled into today's.

Their hooks and scopes open as records that only hold data. Most of them do not know their module,
and pickle fills a module after them, so the first record has `fill_module` patched in. Release
47f9230's modules are converted one by one. Release bcdf629 kept only a rank's own ranges, so the
ranks exchange theirs once the root is filled.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from opdeck._utils.patching import Feature, Need, install_patches, require_feature
from opdeck.parallel.extension import EXTENSIONS
from opdeck.parallel.layers.base import AfterForward, AroundForward, ParallelLayer
from opdeck.parallel.layers.dropout import ParallelDropout
from opdeck.parallel.layers.embedding import VocabParallelEmbedding
from opdeck.parallel.layers.experts import ParallelExperts
from opdeck.parallel.layers.linear import (
    ColumnParallelLinear,
    GatheredColumnParallelLinear,
    RowParallelLinear,
    ScatteredRowParallelLinear,
)
from opdeck.parallel.layers.resharding import ReshardInputs, ReshardOutputs
from opdeck.parallel.layers.sequence import NeedsAllPositions, SequenceParallelBlock
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.ranks.mesh import mesh_of_size
from opdeck.parallel.runtime.placement import add_scopes, mark_models, place, place_quantized
from opdeck.parallel.shards.partial_use import PartialUse
from opdeck.parallel.shards.quantized import ShardedWeight
from opdeck.parallel.shards.spec import ShardSpec, Shares
from opdeck.parallel.shards.state import (
    ModelInfo,
    set_partial_use,
    set_shard_spec,
    shard_specs_of,
    update_state,
)
from opdeck.quantization.weight import QuantizedWeight

# By the id of the shard, so that tied layers get one wrapper.
_wrappers: "weakref.WeakValueDictionary[int, ShardedWeight]" = weakref.WeakValueDictionary()


class Team:
    def __setstate__(self, state: dict[str, Any]) -> None:
        install_patches(Need.EARLIER_PICKLE)
        require_feature(Feature.EARLIER_PICKLES)
        self.group = TensorParallelGroup(state.get("mesh") or mesh_of_size(state["size"], "cpu"))
        if state.get("rank", self.group.rank) != self.group.rank:
            raise ValueError(f"rank {self.group.rank} cannot open rank {state['rank']}'s pickle")


class Cut:
    def __new__(cls, dim: int, size: int, held: Shares, wanted: Shares, _: Shares) -> ShardSpec:  # type: ignore[misc]
        return ShardSpec(dim, size, held, wanted)


class Record:
    """A hook with nothing to keep. pickle looks up those of its methods that were hooks too."""

    team: Team

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "this is a part of a tensor-parallel model that release bcdf629 pickled, and only a "
            "whole one can be converted: load its state dict into that part of a new model"
        )

    def _post_hook(self, *args: Any) -> NoReturn:
        self()

    _enter = after_saving = before_loading = _post_hook


def refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    Record()()


def after_loading(model: nn.Module, _: object) -> None:
    """It is dropped with the records."""


class Use:
    dim: int
    ranges: tuple[tuple[int, int], ...]
    during: Any


class SummedGradients(Record):
    rows: list[int]


class Root(Record):
    """The hook on the root of a model of release bcdf629."""


class SplitLoss(Record):
    stock: Callable[..., object]


class Scope:
    module: nn.Module
    kept: dict[str, Any]

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        """Only other code that had wrapped it can still call it, from within today's scope."""
        own = getattr(type(self.module), self.kept["name"]).__get__(self.module)
        return (self.kept["inner"] or own)(*args, **kwargs)


class Hook(Record):
    successor: type[AroundForward]
    fields: tuple[str, ...] = ()  # the successor's arguments, after the group

    def converted(self) -> AroundForward:
        values = (vars(self).get(name) for name in self.fields)
        return self.successor(self.team.group, *values)


class Column(Hook):
    successor = ColumnParallelLinear


class Row(Hook):
    successor = RowParallelLinear


class GatheredColumn(Hook):
    successor, fields = GatheredColumnParallelLinear, ("shares", "is_head")


class SplitRow(Hook):
    successor, fields = ScatteredRowParallelLinear, ("shares",)


class Lookup(Hook):
    successor, fields = VocabParallelEmbedding, ("shares", "padding")


class Experts(Hook):
    successor, fields = ParallelExperts, ("shares",)


class OnStream(Hook):
    successor, fields = ParallelDropout, ("is_own",)


class Block(Hook):
    successor, fields = SequenceParallelBlock, ("is_first", "is_last")


class Gathering(Hook):
    successor, fields = NeedsAllPositions, ("ends_in_row",)


class OutputsAsWanted(Hook):
    successor, fields = ReshardOutputs, ("held", "wanted")


class InputsAsHeld(Hook):
    successor, fields = ReshardInputs, ("wanted", "held")


def fill_module(original: Callable[..., None], module: nn.Module, state: dict[str, Any]) -> None:
    original(module, state)
    records = [record for _, _, record in _records(module)]
    if root := next((record for record in records if isinstance(record, Root)), None):
        _convert_bcdf629(module, root.team.group)
    elif isinstance(scope := vars(module).get("_opdeck_scope"), Scope):
        _convert_47f9230(module, scope.kept["team"].group)
    elif records and _never_had_a_scope(module, records[0]):
        _convert_47f9230(module, records[0].team.group)


def _never_had_a_scope(module: nn.Module, record: Record) -> bool:
    """A dropout or a list of parameters of release 47f9230.

    Its scopes also pickled a shallow copy of their module, without the scope. That shares the
    module's tables of hooks, and is left alone.
    """
    is_container = type(module).forward is nn.Module.forward and "_opdeck_state" in vars(module)
    return is_container or isinstance(record, OnStream)


def _convert_47f9230(module: nn.Module, group: TensorParallelGroup) -> None:
    own = vars(module)
    for name in ("forward", "generate"):
        if isinstance(scope := own.get(name), Scope):
            del own[name]
            if scope.kept["inner"] is not None:
                own[name] = scope.kept["inner"]
    for name in ("_opdeck_scope", "_opdeck_layer", "_opdeck_state"):
        own.pop(name, None)
    for name, spec in own.pop("_opdeck_cuts", {}).items():
        set_shard_spec(module, name, spec, group)
    for name, use in own.pop("_opdeck_uses", {}).items():
        set_partial_use(module, name, PartialUse(use.dim, use.ranges, use.during), group)
    _convert_hooks(module)
    _convert_methods(module, group)
    if (split := own.pop("_opdeck_split", None)) is not None:
        _, about, options = split
        flags = ("sequence_parallel" in options, "loss_parallel" in options)
        update_state(module, group, model=ModelInfo(about["the model"], *flags))
        for extension in EXTENSIONS:
            extension.adapt(module)
    for name in shard_specs_of(module):
        if isinstance(shard := module._parameters[name], QuantizedWeight):
            earlier = _wrappers.get(id(shard))
            _wrappers[id(shard)] = place_quantized(shard, [(module, name)], group, earlier)
    add_scopes(module, group)


def _convert_bcdf629(root: nn.Module, group: TensorParallelGroup) -> None:
    modules = list(root.modules())
    own = [(vars(m).pop("_opdeck_slices", {}), getattr(m, "padding_idx", None)) for m in modules]
    for module, *by_rank in zip(modules, *group.exchange_objects(own), strict=True):
        for name, (dim, _) in by_rank[0][0].items():
            held = tuple(tuple(ranges[name][1]) for ranges, _ in by_rank)
            size = max(stop for ranges in held for _, stop in ranges)
            set_shard_spec(module, name, ShardSpec(dim, size, held, held), group)
        for _, _, record in _records(module):
            if isinstance(record, Lookup):
                _note_padding(record, [padding for _, padding in by_rank])
            # One with `rows` is on a key head that ranks share, which today's spec says.
            elif isinstance(record, SummedGradients) and not record.rows:
                for part in module.modules():
                    for name in part._parameters:
                        set_partial_use(part, name, PartialUse(), group)
        _convert_hooks(module)
        _convert_methods(module, group)
    mark_models(root, group, digest=0)
    plain = list(root.parameters())
    place(root, group, WeakIdKeyDictionary())
    kept = set(root.parameters())
    for parameter in plain:
        if type(parameter) is nn.Parameter and parameter not in kept:
            parameter.__class__ = _ReplacedParameter


class _ReplacedParameter(nn.Parameter):
    """An optimizer in the same pickle still holds it, and would train nothing in silence."""

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(
            "this parameter of a model that release bcdf629 pickled has been replaced by a "
            "DTensor: make a new optimizer from model.parameters()"
        )


def _note_padding(record: Lookup, by_rank: list[int | None]) -> None:
    for (start, _), padding in zip(vars(record)["shares"], by_rank, strict=True):
        if padding is not None:
            vars(record)["padding"] = start + padding


def _records(module: nn.Module) -> Iterator[tuple[dict[int, Any], int, Record]]:
    """Each with its table of hooks, and its key there."""
    for name in ("forward_pre", "forward", "state_dict", "load_state_dict_pre"):
        table = vars(module).get(f"_{name}_hooks", {})
        for key, hook in list(table.items()):
            hook = getattr(hook, "hook", hook)  # torch wraps those for loading
            if isinstance(record := getattr(hook, "__self__", hook), Record):
                yield table, key, record


def _convert_hooks(module: nn.Module) -> None:
    """Each takes its record's place, and so keeps its order among the user's hooks."""
    successors: dict[Hook, AroundForward] = {}
    for table, key, record in _records(module):
        if not isinstance(record, Hook):
            del table[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)
            continue
        if isinstance(record, OutputsAsWanted | InputsAsHeld):
            spec = next(iter(shard_specs_of(module).values()))
            vars(record).update(held=spec.held, wanted=spec.wanted)
        hook = successors.setdefault(record, record.converted())
        table[key] = hook if table is module._forward_pre_hooks else AfterForward(hook)
        if isinstance(hook, ParallelLayer):
            update_state(module, hook.group, layer=hook)
    for key, function in list(module._load_state_dict_post_hooks.items()):
        if function is after_loading:
            del module._load_state_dict_post_hooks[key]


def _convert_methods(module: nn.Module, group: TensorParallelGroup) -> None:
    for name, value in list(vars(module).items()):
        if isinstance(value, functools.partial) and value.func is refuse:
            delattr(module, name)
        elif isinstance(value, SplitLoss):
            setattr(module, name, value.stock)
            for extension in EXTENSIONS:
                extension.parallelize_loss(module, group)
