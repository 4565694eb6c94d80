"""Collects one rank's changes to a model, checks them as a whole, and only then makes them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

from torch import nn

from opdeck.parallel.layers.base import ParallelLayer
from opdeck.parallel.layers.embedding import VocabParallelEmbedding
from opdeck.parallel.layers.experts import ParallelExperts
from opdeck.parallel.layers.linear import (
    ColumnParallelLinear,
    GatheredColumnParallelLinear,
    RowParallelLinear,
    ScatteredRowParallelLinear,
)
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
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.shards.partial_use import PartialUse
from opdeck.parallel.shards.spec import (
    Range,
    Ranges,
    ShardSpec,
    chunks,
    divide,
    divide_features,
    length,
    one_range_per_rank,
    take_shard,
)
from opdeck.parallel.shards.state import set_partial_use, set_shard_spec, shard_specs_of

from .replaced_forward import has_replaced_forward, works_on_shards


class Edits:
    """One rank's changes to a model.

    With `for_quantization`, shard boundaries fall between quantization groups. Otherwise they are
    those of DTensor's chunks.
    """

    def __init__(
        self, model: nn.Module, plan: Plan, group: TensorParallelGroup, *, for_quantization: bool
    ) -> None:
        self._model, self._group, self._for_quantization = model, group, for_quantization
        self.specs: dict[nn.Parameter, ShardSpec] = {}
        self._attributes: list[tuple[nn.Module, str, int]] = []
        self._layers: dict[nn.Module, ParallelLayer] = {}
        self._sharded: set[nn.Module] = set()  # the layers, and the holders of per-head parameters
        self._summed = list(plan.summed)

        for region in plan.regions:
            if head_ranges := region.head_ranges(group.size, for_quantization=for_quantization):
                self._add_region(region, head_ranges)
        for module in plan.gathered:
            self._add_standalone(module, GatheredColumnParallelLinear, output_dim(module))
        for module in plan.split:
            dim = 1 - output_dim(module)
            self._add_standalone(module, ScatteredRowParallelLinear, dim, divide_features)
        for module in plan.experts:
            self._add_standalone(module, ParallelExperts, 0)
        self._refuse_outside_ties()
        for module in plan.vocabulary:
            if module not in self._sharded:
                self._add_vocabulary(module)

    def apply(self) -> None:
        group, holders = self._group, holders_of_parameters(self._model)
        while self.specs:  # popping frees each unsharded parameter as soon as it is replaced
            parameter, spec = self.specs.popitem()
            ranges = spec.held[group.rank]
            values = take_shard(parameter.detach(), spec.dim, ranges)
            shard = nn.Parameter(values, parameter.requires_grad)
            for module, name in holders.pop(parameter):
                setattr(module, name, shard)
                set_shard_spec(module, name, spec, group)
                if module in self._layers or isinstance(module, nn.Embedding):
                    set_size(module, None if name == "bias" else spec.dim, length(ranges))
        for owner, name, value in self._attributes:
            setattr(owner, name, value)
        for module, layer in self._layers.items():
            layer.attach(module)
            layer.follow(module, next(iter(shard_specs_of(module).values())))
        for module, name in self._summed:
            set_partial_use(module, name, PartialUse(), group)

    def _add_region(self, region: Region, head_ranges: list[Range]) -> None:
        """`head_ranges` has one range for each rank."""
        module, policy, group = region.module, region.policy, self._group

        def spec(dim: int, size: int, ranges_of: Callable[[Range], Ranges]) -> ShardSpec:
            wanted = tuple(map(ranges_of, head_ranges))
            return ShardSpec(dim, size, wanted, wanted)

        def inputs(head_range: Range) -> Ranges:
            return ((head_range[0] * region.head_size, head_range[1] * region.head_size),)

        row = find(module, policy.row)
        by_inputs = spec(1 - output_dim(row), features(row)[0], inputs)
        self._add_layer(row, by_inputs, RowParallelLinear(group))
        for name in policy.columns:
            column, outputs = find(module, name), partial(region.column_ranges, name)
            by_outputs = spec(output_dim(column), features(column)[1], outputs)
            self._add_layer(column, by_outputs, ColumnParallelLinear(group))
        for name, value in region.local_attributes(head_ranges[group.rank], group.size).items():
            self._add_attribute(module, name, value)
        for name in policy.per_head:
            if (table := find(module, name)) is not None:
                by_heads = spec(table.dim() - 1, region.heads, lambda head_range: (head_range,))
                self._add_parameter(owner_of(module, name)[0], table, by_heads)
        for name in policy.shared:
            parts = find(module, name).modules()
            self._summed += [(part, key) for part in parts for key in part._parameters]

    def _add_vocabulary(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding):
            embedding = partial(VocabParallelEmbedding, padding=module.padding_idx)
            self._add_standalone(module, embedding, 0)
        else:
            self._add_standalone(module, GatheredColumnParallelLinear, 0)

    def _add_standalone(
        self,
        module: nn.Module,
        make_layer: Callable[[TensorParallelGroup, list[Range]], ParallelLayer],
        dim: int,
        divided: Callable[[int, int], list[Range]] = divide,
    ) -> None:
        size, ranks = next(module.parameters()).shape[dim], self._group.size
        ranges = chunks(size, ranks)
        if any(start == stop for start, stop in ranges):
            return  # it is too small to give every rank a chunk
        if self._for_quantization:
            ranges = divided(size, ranks)
        spec = ShardSpec(dim, size, one_range_per_rank(ranges), one_range_per_rank(ranges))
        self._add_layer(module, spec, make_layer(self._group, ranges))

    def _add_layer(self, module: nn.Module, spec: ShardSpec, layer: ParallelLayer) -> None:
        if module in self._sharded:
            raise self._refusal(module, "two policies claim it")
        if has_replaced_forward(module) and not works_on_shards(cast(nn.Linear, module), spec):
            reason = "its forward has been replaced by one that needs the whole weight"
            raise self._refusal(module, reason)
        for name, parameter in module.named_parameters():
            if name != "bias":
                self._add_parameter(module, parameter, spec)
            elif not isinstance(layer, RowParallelLinear):
                self._add_parameter(module, parameter, replace(spec, dim=0))
        self._layers[module] = layer

    def _add_parameter(self, module: nn.Module, parameter: nn.Parameter, spec: ShardSpec) -> None:
        if self.specs.setdefault(parameter, spec) != spec:
            raise self._refusal(module, "it is tied to a layer that is sharded differently")
        self._sharded.add(module)

    def _add_attribute(self, module: nn.Module, path: str, value: int) -> None:
        owner, name = owner_of(module, path)
        if not isinstance(owner, nn.Module):  # a config, say, which other modules read too
            raise self._refusal(module, f"{path} is not an attribute of a module")
        self._attributes.append((owner, name, value))

    def _refuse_outside_ties(self) -> None:
        for path, module in self._model.named_modules():
            own = module.parameters(recurse=False)
            if module not in self._sharded and any(parameter in self.specs for parameter in own):
                raise UnknownLayout(
                    f"cannot shard a layer that is tied to {path}, which stays unsharded"
                )

    def _refusal(self, module: nn.Module, reason: str) -> UnknownLayout:
        path = next(path for path, other in self._model.named_modules() if other is module)
        return UnknownLayout(f"cannot shard {path}: {reason}")
