"""Trainable tables that are sharded over a process group, in which each rank has its own batch."""

import copy
import weakref
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from opdeck._migrations.table_pickles import upgrade_sharded
from opdeck._migrations.table_states import rows_of_dtensor
from opdeck.embeddings.collectives import all_gather, rank_and_size
from opdeck.embeddings.training.base import outside_graphs
from opdeck.embeddings.training.lookup import FusedStep, look_up
from opdeck.embeddings.training.requests import check_request
from opdeck.embeddings.training.table_shard import WAYS_TO_SAVE, TableShard
from opdeck.embeddings.training.trainable import TrainableEmbeddingBags
from opdeck.embeddings.training.wrapper import TableWrapper, fill_all
from opdeck.ops.embedding.operators import batch_size

from .placement import Place, check_placement, plan_placement, rows_on_rank
from .routing import AllToAll, RoutedRequest, Routes


class ShardedTrainableEmbeddingBags(TableWrapper):
    """Trainable tables that are sharded over a process group. Each rank passes its own batch.

    A row's gradient is averaged over the ranks, as under DDP, so fp32 tables train as one process
    would on the combined batch. A step takes one all-gather and three all-to-alls, and per-sample
    weights add one all-to-all in each direction.

    It shares `optimizer` with `whole`, so a scheduler keeps working, and frozen tables stay frozen.
    Its only parameter is the empty `updates`, which represents all tables in `requires_grad_` and
    `backward(inputs=...)`. It cannot be moved or cast.

    Its state dict has the keys and shapes of `whole`'s, but each rank holds only its shards, so
    `torch.save` refuses it. `torch.distributed.checkpoint` saves it, and loads it on any number of
    ranks. For a single file, every rank calls torch's
    `get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))`, or
    `full_tensor()` on each sharded entry. `set_model_state_dict` takes whole tables or shards.

    Args:
        whole: Tables with a fused optimizer, the same on every rank. Each rank copies only its own
            shards, so they may be memory-mapped from a file.
        group: The process group. The default is all ranks.
        placement: For each table, its rank in `group`, or "rows" for an equal shard on every rank.
            By default, memory and lookups are balanced over the ranks, and a table that has more
            than `0.5 / world_size` of either is sharded by row.
        lookups: For the default placement, each table's expected number of indices per example. The
            default is the number of its features.
        device: The device for this rank's shards. The default is that of `whole`.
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
        rank, ranks = rank_and_size(group)
        shapes = [tuple(table.shape) for table in whole.weights]
        if lookups is None:
            lookups = [whole.feature_table_map.count(table) for table in range(len(shapes))]
        places = tuple(plan_placement(shapes, lookups, ranks) if placement is None else placement)
        trains = [table.requires_grad for table in whole.weights]
        own = (places, shapes, whole.feature_table_map, whole.pooling, whole._rule, trains)
        gathered = [None] * ranks
        dist.all_gather_object(gathered, own, group)
        if any(each != gathered[0] for each in gathered):
            raise ValueError("the ranks differ in their tables, settings or placement")
        check_placement(places, shapes, ranks)

        spans = {}
        for table, place in enumerate(places):
            if span := rows_on_rank(place, shapes[table][0], ranks, rank):
                spans[table] = span
        meta_copy = whole._zeros_like(shapes, device="meta")
        for table, is_trained in zip(meta_copy.weights, trains, strict=True):
            table.requires_grad = is_trained
        super().__init__(meta_copy, _shards_of(whole, spans, device or whole.steps.device))
        self.placement, self._group, self._ranks = places, group, ranks
        self._spans = spans  # this rank's rows, for each table of which it has any
        self._derive()

    def _derive(self) -> None:
        self._routes = Routes(self._plan, self.placement, self._ranks, self._local.steps.device)

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Look up this rank's batch, which may have any size, as `TrainableEmbeddingBags` does.

        Every rank must make each call, and later run its backward pass. A bad request raises on all
        ranks.
        """
        group, ranks, rank = self._group, self._ranks, dist.get_rank(self._group)
        request, batches, received = self._exchange_sizes(indices, offsets, per_sample_weights)
        batch, order, counts, lookups, scales = request
        sent = counts.tolist()

        # Send each index to the rank that has its row. There, all ranks' examples form one batch.
        lookups[1] += sum(batches[:rank])
        features, examples, rows = AllToAll.apply(lookups.T[order], sent, received, group, 1).T
        bags, by_bag = (features * sum(batches) + examples).sort(stable=True)
        bag_count = len(self._local.feature_table_map) * sum(batches)
        ends = torch.searchsorted(bags, torch.arange(bag_count + 1, device=bags.device))
        if scales is not None:  # their gradient is not averaged, like that of any other input
            scales = AllToAll.apply(scales[order], sent, received, group, ranks)[by_bag]

        trains = self._trains()
        # The dummy table counts as trained, so that every rank counts the step.
        fused_step = FusedStep([*(trains[table] for table in self._spans), True], is_wrapped=True)
        found = outside_graphs(look_up)(
            self._local, fused_step, rows[by_bag], ends, scales, self.updates
        )

        # Send the results back, and add up the partial sums of bags that span several ranks.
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

    def _exchange_sizes(
        self, indices: Tensor, offsets: Tensor, scales: Tensor | None
    ) -> tuple[RoutedRequest, list[int], list[int]]:
        """Returns the routed request, and each rank's batch size and count of indices for us."""
        try:
            request = self._route(indices, offsets, scales)
        except (AttributeError, RuntimeError, TypeError, ValueError):
            all_gather(self._local.steps.new_full((self._ranks + 2,), -1), self._group)
            raise
        scales = request.scales
        needs_grad = scales is not None and scales.requires_grad and torch.is_grad_enabled()
        header = F.pad(request.counts, (2, 0))
        header[0], header[1] = request.batch, (scales is not None) + needs_grad
        headers = torch.stack(all_gather(header, self._group))
        batches, kinds_of_scales, *counts = headers.T.tolist()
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
            wholes, span = self._whole._table_state(table), self._spans.get(table, range(0))
            if span:
                owns = list(self._local._table_state(numbers[table]).values())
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
    """Copies these rows. A dummy table and feature are appended, since a rank may have no other."""
    widths = [table.shape[1] for table in whole.weights]
    numbers = {table: number for number, table in enumerate(spans)}
    features = [numbers[table] for table in whole.feature_table_map if table in spans]
    local = whole._zeros_like(
        [*((len(span), widths[table]) for table, span in spans.items()), (1, widths[0])],
        feature_table_map=[*features, len(spans)],
        pooling="none" if whole.pooling == "none" else "sum",
        device=device,
    )
    for table, span in spans.items():
        sources, targets = whole._table_state(table), local._table_state(numbers[table])
        for source, target in zip(sources.values(), targets.values(), strict=True):
            target.copy_(source[span.start : span.stop])
    return local
