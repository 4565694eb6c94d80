"""Collects one rank's changes to a model, checks them as a whole, and only then makes them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from opdeck.parallel.collectives.group import TensorParallelGroup
from opdeck.parallel.planning.modules import (
    UnknownLayout,
    features,
    find,
    holders_of_parameters,
    output_dim,
    owner_of,
    set_size,
)
from opdeck.parallel.planning.plan import Plan
from opdeck.parallel.planning.regions import Region
from opdeck.parallel.shards.local import Use, set_use
from opdeck.parallel.shards.spec import (
    CUTS,
    Range,
    ShardSpec,
    chunks_or,
    divide,
    divide_features,
    each_its_own,
    length,
    shard_specs_of,
    take_shard,
)

from . import linear
from .replaced_forward import has_foreign_forward, works_on_shards


class Edits:
    """Slices `for_codes` are cut between quantization groups, and others as DTensor cuts them."""

    def __init__(
        self, model: nn.Module, plan: Plan, team: TensorParallelGroup, *, for_codes: bool
    ) -> None:
        self._model, self._team, self._for_codes = model, team, for_codes
        self.cuts: dict[nn.Parameter, ShardSpec] = {}
        self._attributes: list[tuple[object, str, object]] = []
        self._hooks: dict[nn.Module, Any] = {}
        self._layers: set[nn.Module] = set()
        self._summed = list(plan.summed)

        for region in plan.regions:
            if region.shares(team.size):
                self._region(region)
        for layer in plan.gathered:
            self._standalone(layer, linear.GatheredColumn, output_dim(layer), divide)
        for layer in plan.split:
            self._standalone(layer, linear.SplitRow, 1 - output_dim(layer), divide_features)
        for layer in plan.experts:
            self._standalone(layer, linear.Experts, 0, divide)
        self._refuse_outside_ties()
        for layer in plan.vocabulary:
            if layer not in self._layers:
                self._vocabulary(layer)

    def apply(self) -> None:
        rank, holders = self._team.rank, holders_of_parameters(self._model)
        while self.cuts:  # which drops each whole parameter as soon as it is replaced
            parameter, cut = self.cuts.popitem()
            values = take_shard(parameter.detach(), cut.dim, cut.held[rank])
            local = nn.Parameter(values, parameter.requires_grad)
            for module, name in holders.pop(parameter):
                setattr(module, name, local)
                vars(module)[CUTS] = {**shard_specs_of(module), name: cut}
                if module in self._hooks or isinstance(module, nn.Embedding):
                    set_size(module, None if name == "bias" else cut.dim, length(cut.held[rank]))
        for owner, name, value in self._attributes:
            setattr(owner, name, value)
        for module, hook in self._hooks.items():
            hook.attach(module)
            hook.follow(module, next(iter(shard_specs_of(module).values())))
        for module, name in self._summed:
            set_use(module, name, Use())

    def _region(self, region: Region) -> None:
        module, policy, team = region.module, region.policy, self._team
        shares: Any = region.shares(team.size, for_codes=self._for_codes)
        released: Any = region.shares(team.size)

        def cut(dim: int, size: int, ranges: Callable[[Range], Any]) -> ShardSpec:
            wanted = tuple(map(ranges, shares))
            return ShardSpec(dim, size, wanted, wanted, tuple(map(ranges, released)))

        def inputs(share: Range) -> Any:
            return ((share[0] * region.head_size, share[1] * region.head_size),)

        row = find(module, policy.row)
        self._slice(row, cut(1 - output_dim(row), features(row)[0], inputs), linear.Row(team))
        for name in policy.columns:
            column = find(module, name)
            outputs = lambda share, name=name: region.column_ranges(name, share)  # noqa: E731
            its_cut = cut(output_dim(column), features(column)[1], outputs)
            self._slice(column, its_cut, linear.Column(team))
        for name, value in region.local_attributes(shares[team.rank], team.size).items():
            self._set(module, name, value)
        for name in policy.per_head:
            if (table := find(module, name)) is not None:
                heads = cut(table.dim() - 1, region.heads, lambda share: (share,))
                self._cut(owner_of(module, name)[0], table, heads)
        for name in policy.shared:
            parts = find(module, name).modules()
            self._summed += [(part, key) for part in parts for key in part._parameters]

    def _vocabulary(self, layer: Any) -> None:
        kind = linear.Lookup if isinstance(layer, nn.Embedding) else linear.GatheredColumn
        self._standalone(layer, kind, 0, divide)
        if hook := self._hooks.get(layer):
            hook.is_head, hook.padding = True, getattr(layer, "padding_idx", None)

    def _standalone(self, layer: Any, kind: Any, dim: int, divided: Any) -> None:
        size, ranks = next(layer.parameters()).shape[dim], self._team.size
        if size >= ranks and (ranks - 1) * -(-size // ranks) < size:  # no chunk is empty
            released: Sequence[Range] = divided(size, ranks)
            shares = list(released) if self._for_codes else chunks_or(list(released))
            held = each_its_own(shares)
            cut = ShardSpec(dim, size, held, held, each_its_own(released))
            self._slice(layer, cut, kind(self._team, shares))

    def _slice(self, layer: Any, cut: ShardSpec, hook: linear.Layer) -> None:
        if layer in self._layers:
            raise UnknownLayout(f"cannot split {self._path(layer)}: two policies claim it")
        if has_foreign_forward(layer) and not works_on_shards(layer, cut):
            raise UnknownLayout(
                f"cannot split {self._path(layer)}: its forward has been replaced by one that "
                "needs the whole weight"
            )
        for name, parameter in layer.named_parameters():
            if name != "bias":
                self._cut(layer, parameter, cut)
            elif not isinstance(hook, linear.Row):
                self._cut(layer, parameter, cut._replace(dim=0))
        self._hooks[layer] = hook

    def _cut(self, layer: nn.Module, parameter: Any, cut: ShardSpec) -> None:
        if self.cuts.setdefault(parameter, cut) != cut:
            raise UnknownLayout(
                f"cannot split {self._path(layer)}: it is tied to a layer that splits differently"
            )
        self._layers.add(layer)

    def _set(self, module: nn.Module, path: str, value: object) -> None:
        owner, name = owner_of(module, path)
        if not isinstance(owner, nn.Module):  # a config, say, which other modules read too
            raise UnknownLayout(f"cannot split {self._path(module)}: {path} is not a module's own")
        self._attributes.append((owner, name, value))

    def _refuse_outside_ties(self) -> None:
        for path, module in self._model.named_modules():
            own = module.parameters(recurse=False)
            if module not in self._layers and any(parameter in self.cuts for parameter in own):
                raise UnknownLayout(
                    f"cannot split a layer that is tied to {path}, which stays whole"
                )

    def _path(self, layer: nn.Module) -> str:
        return next(path for path, module in self._model.named_modules() if module is layer)
