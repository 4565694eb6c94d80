"""Collects one rank's changes to a model, checks them as a whole, and only then makes them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from . import _hooks
from ._modules import UnknownLayout, features, find, output_dim, owner_of, size_attributes
from ._plan import Plan
from ._regions import Range, Region, divide, divide_features
from ._team import Team
from ._vocabulary import vocabulary_layers

SLICES = "_opdeck_slices"  # on each module: {parameter name: (dim, ranges)}


class Edits:
    def __init__(self, model: nn.Module, plan: Plan, team: Team) -> None:
        self._model, self._team = model, team
        self.cuts: dict[nn.Parameter, tuple[int, list[Range]]] = {}
        self._attributes: list[tuple[object, str, object]] = []
        self._hooks: list[tuple[nn.Module, Any]] = [(model, _hooks.Entrance(team))]
        self._layers: set[nn.Module] = set()

        for region in plan.regions:
            if shares := region.shares(team.size):
                self._region(region, shares)
        for layer in plan.gathered:
            if features(layer)[1] >= team.size:
                self._gathered(layer, divide(features(layer)[1], team.size))
        for layer in plan.split:
            if features(layer)[0] >= team.size:
                shares = divide_features(features(layer)[0], team.size)
                self._inputs(layer, shares[team.rank], _hooks.SplitRow(team, shares))
        self._refuse_outside_ties()
        for layer in vocabulary_layers(model, team.size):
            if layer not in self._layers:
                self._vocabulary(layer)

    def apply(self) -> None:
        holders: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
        for module in self._model.modules():
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                holders.setdefault(parameter, []).append((module, name))
        for parameter, (dim, ranges) in self.cuts.items():
            pieces = [parameter.detach().narrow(dim, a, b - a) for a, b in ranges]
            local = nn.Parameter(torch.cat(pieces, dim).contiguous(), parameter.requires_grad)
            for module, name in holders[parameter]:
                setattr(module, name, local)
                setattr(module, SLICES, {**vars(module).get(SLICES, {}), name: (dim, ranges)})
        for owner, name, value in self._attributes:
            setattr(owner, name, value)
        for module, hook in self._hooks:
            hook.attach(module)

    def _region(self, region: Region, shares: Sequence[Range]) -> None:
        module, policy, team = region.module, region.policy, self._team
        start, stop = share = shares[team.rank]
        inputs = (start * region.head_size, stop * region.head_size)
        self._inputs(find(module, policy.row), inputs, _hooks.Row(team))
        keys_are_shared = region.key_heads < team.size
        for name in policy.columns:
            column, ranges = find(module, name), region.column_ranges(name, share)
            self._outputs(column, ranges, _hooks.Column(team))
            if keys_are_shared and min(region.parts[name]) < region.heads * region.head_size:
                dim, size = output_dim(column), features(column)[1]
                self._hooks.append((column, _hooks.SummedGradients(team, dim, size, ranges)))
        for name in policy.sizes:
            self._set(module, name, region.local_size(find(module, name), share))
        if policy.group_size and keys_are_shared:
            self._set(module, policy.group_size, stop - start)
        for name in policy.per_head:
            if (table := find(module, name)) is not None:
                owner = owner_of(module, name)[0]
                self._cut(owner, table, table.dim() - 1, [share])
                if isinstance(owner, nn.Embedding):
                    self._set(owner, "embedding_dim", stop - start)
        self._hooks += [(find(module, n), _hooks.SummedGradients(team)) for n in policy.shared]

    def _vocabulary(self, layer: Any) -> None:
        shares = divide(len(layer.weight), self._team.size)
        if not isinstance(layer, nn.Embedding):
            return self._gathered(layer, shares)
        start, stop = shares[self._team.rank]
        self._cut(layer, layer.weight, 0, [(start, stop)])
        self._set(layer, "num_embeddings", stop - start)
        if (padding := layer.padding_idx) is not None:
            self._set(layer, "padding_idx", padding - start if start <= padding < stop else None)
        self._hooks.append((layer, _hooks.Lookup(self._team, shares)))

    def _gathered(self, linear: nn.Module, shares: Sequence[Range]) -> None:
        self._outputs(linear, [shares[self._team.rank]], _hooks.GatheredColumn(self._team, shares))

    def _outputs(self, linear: Any, ranges: list[Range], hook: _hooks.Hook) -> None:
        self._slice(linear, 1, ranges, hook)
        if linear.bias is not None:
            self._cut(linear, linear.bias, 0, ranges)

    def _inputs(self, linear: nn.Module, share: Range, hook: _hooks.Hook) -> None:
        self._slice(linear, 0, [share], hook)

    def _slice(self, linear: Any, side: int, ranges: list[Range], hook: _hooks.Hook) -> None:
        """`side` is 0 for the inputs and 1 for the outputs."""
        if linear in self._layers:
            raise UnknownLayout(f"cannot split {self._path(linear)}: two policies claim it")
        dim = output_dim(linear) if side else 1 - output_dim(linear)
        self._cut(linear, linear.weight, dim, ranges)
        self._set(linear, size_attributes(linear)[side], sum(b - a for a, b in ranges))
        self._hooks.append((linear, hook))

    def _cut(self, layer: nn.Module, parameter: Any, dim: int, ranges: list[Range]) -> None:
        if self.cuts.setdefault(parameter, (dim, ranges)) != (dim, ranges):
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
