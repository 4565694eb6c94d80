"""The hooks and scopes of the tensor-parallel models that releases bcdf629 and 47f9230 pickled.

They are unpickled as records that only hold data, under their old class names. Most do not know
their module, so parallel_bcdf629.py or parallel_47f9230.py converts them once it is restored.
"""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch import nn

from opdeck._utils.patching import Feature, Need, install_patches, require_feature
from opdeck._utils.pickles import State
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
from opdeck.parallel.shards.spec import RangesByRank, ShardSpec
from opdeck.parallel.shards.state import (
    shard_specs_of,
    update_state,
)


class Team:
    def __setstate__(self, state: State) -> None:
        install_patches(Need.EARLIER_PICKLE)
        require_feature(Feature.EARLIER_PICKLES)
        self.has_plain_shards = "mesh" not in state  # bcdf629's
        self.group = TensorParallelGroup(state.get("mesh") or mesh_of_size(state["size"], "cpu"))
        if state.get("rank", self.group.rank) != self.group.rank:
            raise ValueError(f"rank {self.group.rank} cannot open rank {state['rank']}'s pickle")


class Cut:
    def __new__(  # type: ignore[misc]
        cls, dim: int, size: int, held: RangesByRank, wanted: RangesByRank, _: RangesByRank
    ) -> ShardSpec:
        return ShardSpec(dim, size, held, wanted)


class Record:
    """Stands for an old hook. pickle also looks up those of its methods that were hooks."""

    team: Team

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("this hook of an earlier release was pickled without its module")

    def _post_hook(self, *args: Any) -> NoReturn:
        self()

    _enter = after_saving = before_loading = _post_hook


def after_loading(model: nn.Module, _: object) -> None:
    """Stands for an old hook, which `convert_hooks` removes."""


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
        """Only reached through other code's wrapper around it, from inside the new scope."""
        own = getattr(type(self.module), self.kept["name"]).__get__(self.module)
        return (self.kept["inner"] or own)(*args, **kwargs)


class Hook(Record):
    successor: type[AroundForward]
    fields: tuple[str, ...] = ()  # the successor's arguments, after the group

    def converted(self) -> AroundForward:
        values = (getattr(self, name, None) for name in self.fields)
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
    shares: list[tuple[int, int]]
    padding: int | None
    successor, fields = VocabParallelEmbedding, ("shares", "padding")


class Experts(Hook):
    successor, fields = ParallelExperts, ("shares",)


class OnStream(Hook):
    successor, fields = ParallelDropout, ("is_own",)


class Block(Hook):
    successor, fields = SequenceParallelBlock, ("is_first", "is_last")


class Gathering(Hook):
    successor, fields = NeedsAllPositions, ("ends_in_row",)


class Resharding(Hook):
    held: RangesByRank
    wanted: RangesByRank


class OutputsAsWanted(Resharding):
    successor, fields = ReshardOutputs, ("held", "wanted")


class InputsAsHeld(Resharding):
    successor, fields = ReshardInputs, ("wanted", "held")


def records_of(module: nn.Module) -> Iterator[tuple[dict[int, Any], int, Record]]:
    """Each record among the module's hooks, with its dict of hooks and its key there."""
    for name in ("forward_pre", "forward", "state_dict", "load_state_dict_pre"):
        table = getattr(module, f"_{name}_hooks", {})
        for key, hook in list(table.items()):
            hook = getattr(hook, "hook", hook)  # torch wraps those for loading
            if isinstance(record := getattr(hook, "__self__", hook), Record):
                yield table, key, record


def convert_hooks(module: nn.Module) -> None:
    """Replaces each record by a new hook under the same key, which keeps the hooks' order."""
    successors: dict[Hook, AroundForward] = {}
    for table, key, record in records_of(module):
        if not isinstance(record, Hook):
            del table[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)
            continue
        if isinstance(record, Resharding):
            spec = next(iter(shard_specs_of(module).values()))
            record.held, record.wanted = spec.held, spec.wanted
        hook = successors.setdefault(record, record.converted())
        table[key] = hook if table is module._forward_pre_hooks else AfterForward(hook)
        if isinstance(hook, ParallelLayer):
            update_state(module, hook.group, layer=hook)
    for key, function in list(module._load_state_dict_post_hooks.items()):
        if function is after_loading:
            del module._load_state_dict_post_hooks[key]
