"""Trainable tables sharded over a process group, each of whose ranks feeds a batch of its own."""

import copy
import weakref
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from opdeck._migrations.table_pickles import upgrade_sharded
from opdeck._migrations.table_states import rows_of_dtensor
from opdeck.ops.embedding.operators import batch_size

from .base import outside_graphs
from .lookup import Stepping, look_up
from .placement import Place, check_placement, plan_placement, rows_on_rank
from .requests import check_request
from .routing import AllToAll, RoutedRequest, Routes
from .table_shard import WAYS_TO_SAVE, TableShard
from .trainable import TrainableEmbeddingBags
from .wrapper import Wrapper, fill_all


class ShardedTrainableEmbeddingBags(Wrapper):
    """Copies this rank's shards of `whole`, which may be mapped from a file.

    `placement` has each table's rank, or "rows" to shard it by row. By default it balances bytes
    and `lookups`, each table's indices for one example. Gradients are averaged over the ranks.
    """

    _IS_REPLICATED = False
    _DERIVED = ("_routes",)
    _upgrade = staticmethod(upgrade_sharded)

    def __init__(
        self,
        whole: TrainableEmbeddingBags,
        group: dist.ProcessGroup | None = None,
        *,
        placement: Sequence[Place] | None = None,
        lookups: Sequence[float] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        ranks, rank = dist.get_world_size(group), dist.get_rank(group)
        shapes = [tuple(table.shape) for table in whole.weights]
        if lookups is None:
            lookups = [whole.feature_table_map.count(table) for table in range(len(shapes))]
        places = tuple(plan_placement(shapes, lookups, ranks) if placement is None else placement)
        trains = [table.requires_grad for table in whole.weights]
        own = (places, shapes, whole.feature_table_map, whole.pooling, whole._rule, trains)
        dist.all_gather_object(everyones := [None] * ranks, own, group)
        if any(each != everyones[0] for each in everyones):
            raise ValueError("the ranks differ in their tables, settings or placement")
        check_placement(places, shapes, ranks)

        spans = {
            t: rows_on_rank(place, shapes[t][0], ranks, rank) for t, place in enumerate(places)
        }
        spans = {table: span for table, span in spans.items() if span}
        meta_copy = whole._like(shapes, device="meta")
        for table, is_trained in zip(meta_copy.weights, trains, strict=True):
            table.requires_grad = is_trained
        super().__init__(meta_copy, _shards_of(whole, spans, device or whole.steps.device))
        self.placement, self._group, self._ranks = places, group, ranks
        self._spans = spans  # the rows that this rank has, of each table that it has some of
        self._derive()

    def _derive(self) -> None:
        self._routes = Routes(self._plan, self.placement, self._ranks, self._local.steps.device)

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Every rank calls it, and later runs its backward pass. An error is raised on all."""
        group, ranks, rank = self._group, self._ranks, dist.get_rank(self._group)
        request, batches, received = self._announce(indices, offsets, per_sample_weights)
        batch, order, counts, lookups, scales = request
        sent = counts.tolist()

        # The lookups go to their rows, where all ranks' examples make one batch.
        lookups[1] += sum(batches[:rank])
        features, examples, rows = AllToAll.apply(lookups.T[order], sent, received, group, 1).T
        bags, by_bag = (features * sum(batches) + examples).sort(stable=True)
        bag_count = len(self._local.feature_table_map) * sum(batches)
        ends = torch.searchsorted(bags, torch.arange(bag_count + 1, device=bags.device))
        if scales is not None:  # their gradient is the rank's own, as for any input
            scales = AllToAll.apply(scales[order], sent, received, group, ranks)[by_bag]

        trains = self._trains()
        # The spare table counts as trained, so that every rank counts the step.
        stepping = Stepping([*(trains[table] for table in self._spans), True], is_wrapped=True)
        found = outside_graphs(look_up)(
            self._local, stepping, rows[by_bag], ends, scales, self.updates
        )

        # The results go back, and those of a bag whose rows lie on several ranks are added up.
        if self._whole.pooling == "none":
            back = AllToAll.apply(found[by_bag.argsort()], received, sent, group, 1 / ranks)
            return back[order.argsort()]
        width = len(self._routes.columns[rank])
        sizes = [batch * len(columns) for columns in self._routes.columns]
        parts = AllToAll.apply(
            found[:, :width].flatten(), [n * width for n in batches], sizes, group, 1 / ranks
        )
        result = parts.new_zeros(batch, self._routes.width)
        for columns, part in zip(self._routes.columns, parts.split(sizes), strict=True):
            result.index_add_(1, columns, part.view(batch, len(columns)))
        return result

    def _announce(
        self, indices: Tensor, offsets: Tensor, scales: Tensor | None
    ) -> tuple[RoutedRequest, list[int], list[int]]:
        """Routes the request. Returns it, each rank's batch size, and its lookups for this rank."""
        try:
            request = self._route(indices, offsets, scales)
        except (AttributeError, RuntimeError, TypeError, ValueError):
            self._gather(self._local.steps.new_full((self._ranks + 2,), -1))
            raise
        scales = request.scales
        needs_grad = scales is not None and scales.requires_grad and torch.is_grad_enabled()
        header = F.pad(request.counts, (2, 0))
        header[0], header[1] = request.batch, (scales is not None) + needs_grad
        batches, kinds_of_scales, *counts = self._gather(header).T.tolist()
        if min(batches) < 0:
            raise RuntimeError(f"rank {batches.index(-1)} has a bad embedding request")
        if len(set(kinds_of_scales)) > 1:
            raise RuntimeError(
                "per_sample_weights must be given, and need a gradient, on all ranks or none"
            )
        return request, batches, counts[dist.get_rank(self._group)]

    def _route(self, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> RoutedRequest:
        whole, device = self._whole, self._local.steps.device
        if any(t is not None and t.device != device for t in (indices, offsets, scales)):
            raise ValueError(f"the request must be on {device}")
        count = len(whole.feature_table_map)
        batch = batch_size(count, indices, offsets, scales, whole.pooling != "none")
        check_request(whole._tables(), whole.feature_table_map, indices, offsets)
        return self._routes.route(batch, indices, offsets, scales)

    def _gather(self, header: Tensor) -> Tensor:
        headers = [torch.empty_like(header) for _ in range(self._ranks)]
        dist.all_gather(headers, header, self._group)
        return torch.stack(headers)

    def __getstate__(self) -> dict[str, object]:
        if self._ranks > 1:
            raise RuntimeError(f"this rank holds only a shard of the tables. {WAYS_TO_SAVE}")
        return super().__getstate__()

    def __deepcopy__(self, memo: dict[int, object]) -> "ShardedTrainableEmbeddingBags":
        """A copy of this rank's shards, in the same process group."""
        memo[id(self._group)] = self._group
        other = memo[id(self)] = object.__new__(type(self))
        other.__setstate__(copy.deepcopy(super().__getstate__(), memo))
        return other

    def _entries_to_save(self) -> dict[str, Tensor]:
        """Every rank has every key, and no rank waits for another."""
        entries = {"steps": self._local.steps, "format": self._local.format}
        group = self._group or dist.group.WORLD
        assert group is not None
        numbers = {table: number for number, table in enumerate(self._spans)}
        for table in range(len(self.placement)):
            wholes, span = self._whole._arrays(table), self._spans.get(table, range(0))
            if span:
                owns = list(self._local._arrays(numbers[table]).values())
            else:
                device = self._local.steps.device
                owns = [torch.empty_like(whole[:0], device=device) for whole in wholes.values()]
            for (key, whole), own in zip(wholes.items(), owns, strict=True):
                if self._ranks > 1:
                    own = TableShard(own, span, len(whole), weakref.ref(group))
                entries[key] = own
        return entries

    def _load_entries(
        self, entries: Mapping[str, Tensor], stored: Mapping[str, Tensor], prefix: str
    ) -> None:
        """A rank needs no entry for a table of which it has no row."""
        targets, sources, rank = {}, {}, dist.get_rank(self._group)
        for key, own in entries.items():
            if isinstance(own, TableShard) and not own.span:
                continue
            targets[key] = own.local if isinstance(own, TableShard) else own
            if key not in stored:
                continue
            if (rows := rows_of_dtensor(key, stored[key], rank, targets[key])) is None:
                rows = own.rows_from(stored[key]) if isinstance(own, TableShard) else stored[key]
            sources[key] = rows
        fill_all(targets, sources, prefix)


def _shards_of(
    whole: TrainableEmbeddingBags, spans: Mapping[int, range], device: torch.device | str
) -> TrainableEmbeddingBags:
    """These rows of these tables. A spare table and feature follow, so that every rank has one."""
    widths = [table.shape[1] for table in whole.weights]
    numbers = {table: number for number, table in enumerate(spans)}
    features = [numbers[table] for table in whole.feature_table_map if table in spans]
    local = whole._like(
        [*((len(span), widths[table]) for table, span in spans.items()), (1, widths[0])],
        feature_table_map=[*features, len(spans)],
        pooling="none" if whole.pooling == "none" else "sum",
        device=device,
    )
    for table, span in spans.items():
        sources, targets = whole._arrays(table), local._arrays(numbers[table])
        for source, target in zip(sources.values(), targets.values(), strict=True):
            target.copy_(source[span.start : span.stop])
    return local
