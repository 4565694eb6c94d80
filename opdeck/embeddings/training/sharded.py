"""Trainable tables over several ranks, each of which feeds a batch of its own."""

import copy
import weakref
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.tensors import is_dtensor
from opdeck.ops.embedding.operators import batch_size

from .lookup import Stepping, look_up
from .placement import BY_ROW, Place, plan_placement, rows_of_a_part, splits
from .requests import check_request
from .table_shard import WAYS_TO_SAVE, TableShard
from .trainable import TrainableEmbeddingBags, outside_graphs
from .wrapper import Wrapper


class ShardedTrainableEmbeddingBags(Wrapper):
    """Copies this rank's share of `whole`, which may be mapped from a file.

    `placement` has each table's rank, or "rows" to split it. By default it balances bytes and
    `lookups`, each table's indices for one example. A row's gradient is the mean over the ranks.
    """

    _WHOLE = "_outline"
    _IS_REPLICATED = False
    _outline: TrainableEmbeddingBags

    def __init__(
        self,
        whole: TrainableEmbeddingBags,
        group: dist.ProcessGroup | None = None,
        *,
        placement: Sequence[Place] | None = None,
        lookups: Sequence[float] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        ranks, rank, features = (
            dist.get_world_size(group),
            dist.get_rank(group),
            whole.feature_table_map,
        )
        shapes = [tuple(table.shape) for table in whole.weights]
        lookups = [features.count(t) for t in range(len(shapes))] if lookups is None else lookups
        places = tuple(plan_placement(shapes, lookups, ranks) if placement is None else placement)
        trains = [table.requires_grad for table in whole.weights]
        _check_places(places, shapes, (features, whole.pooling, whole._rule, trains), group)
        spans = {t: _span(place, shapes[t][0], ranks, rank) for t, place in enumerate(places)}
        spans = {table: span for table, span in spans.items() if span}
        # The last table and feature are never looked up. They give every rank some.
        shapes_here = [*((len(span), shapes[t][1]) for t, span in spans.items()), (1, shapes[0][1])]
        numbers = {table: number for number, table in enumerate(spans)}
        inner = whole._like(
            shapes_here,
            feature_table_map=[*(numbers[t] for t in features if t in spans), len(spans)],
            pooling="none" if whole.pooling == "none" else "sum",
            device=device or whole.steps.device,
        )
        outline = whole._like(shapes, device="meta")
        for table, is_trained in zip(outline.weights, trains, strict=True):
            table.requires_grad = is_trained
        super().__init__(inner, outline)
        self.placement, self._group, self._spans, self._arrays = places, group, spans, {}
        for number, (table, span) in enumerate(spans.items()):
            pairs = zip(whole._arrays(table).items(), inner._arrays(number).values(), strict=True)
            for (key, source), own in pairs:
                self._arrays[key] = table, own.copy_(source[span.start : span.stop])

        held = [[places[t] in (other, BY_ROW) for t in features] for other in range(ranks)]
        edges = list(accumulate((shapes[t][1] for t in features), initial=0))
        self._columns = [
            inner.steps.new_tensor(
                [c for f, has in enumerate(own) if has for c in range(*edges[f : f + 2])]
            )
            for own in held
        ]
        self._width, self._local_features = edges[-1], inner.steps.new_tensor(held).cumsum(1) - 1
        routes = [
            (0, rows_of_a_part(shapes[t][0], ranks))
            if places[t] == BY_ROW
            else (places[t], shapes[t][0])
            for t in features
        ]
        self._first_ranks, self._part_rows = inner.steps.new_tensor(routes).T

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Every rank calls it, and later runs its backward pass. An error is raised on all."""
        group, pooling, ranks = self._group, self._outline.pooling, len(self._columns)
        header, fault = self._inner.steps.new_full((ranks + 2,), -1), None
        try:
            batch, order, counts, lookups, scales = self._route(
                indices, offsets, per_sample_weights
            )
            needs_grad = scales is not None and scales.requires_grad and torch.is_grad_enabled()
            header = F.pad(counts, (2, 0))
            header[0], header[1] = batch, (scales is not None) + needs_grad
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            fault = error
        dist.all_gather(headers := [torch.empty_like(header) for _ in range(ranks)], header, group)
        batches, kinds, *all_counts = torch.stack(headers).T.tolist()
        if min(batches) < 0:
            raise fault or RuntimeError(f"rank {batches.index(-1)} has a bad embedding request")
        if len(set(kinds)) > 1:
            raise RuntimeError(
                "per_sample_weights must be given, and need a gradient, on all ranks or none"
            )

        rank = dist.get_rank(group)
        sent, received = counts.tolist(), all_counts[rank]
        lookups[1] += sum(batches[:rank])
        features, examples, rows = _Exchange.apply(lookups.T[order], sent, received, group, 1).T
        bags, by_bag = (features * sum(batches) + examples).sort(stable=True)
        bag_count = len(self._inner.feature_table_map) * sum(batches)
        ends = torch.searchsorted(bags, torch.arange(bag_count + 1, device=bags.device))
        if scales is not None:  # their gradient is the rank's own, as for any input
            scales = _Exchange.apply(scales[order], sent, received, group, ranks)[by_bag]
        trains = self._trains()
        # The last table counts as trained, so that every rank counts the step.
        stepping = Stepping([*(trains[table] for table in self._spans), True], is_wrapped=True)
        request = rows[by_bag], ends, scales
        found = outside_graphs(look_up)(self._inner, stepping, *request, self.updates)
        if pooling == "none":
            back = _Exchange.apply(found[by_bag.argsort()], received, sent, group, 1 / ranks)
            return back[order.argsort()]

        width = len(self._columns[rank])
        sizes = [batch * len(columns) for columns in self._columns]
        parts = _Exchange.apply(
            found[:, :width].flatten(), [n * width for n in batches], sizes, group, 1 / ranks
        )
        result = parts.new_zeros(batch, self._width)
        for columns, part in zip(self._columns, parts.split(sizes), strict=True):
            result.index_add_(1, columns, part.view(batch, len(columns)))
        return result

    def _route(self, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> tuple[Any, ...]:
        """The order by owner, the owners' counts, and each feature, example and row there."""
        outline, device = self._outline, self._inner.steps.device
        if any(t is not None and t.device != device for t in (indices, offsets, scales)):
            raise ValueError(f"the request must be on {device}")
        count = len(outline.feature_table_map)
        batch = batch_size(count, indices, offsets, scales, outline.pooling != "none")
        check_request(outline._tables(), outline.feature_table_map, indices, offsets)
        lengths = offsets.diff().long()
        bags = torch.repeat_interleave(lengths, output_size=len(indices))
        features, examples = bags // max(batch, 1), bags % max(batch, 1)
        owners = self._first_ranks[features] + indices // self._part_rows[features]
        rows = indices % self._part_rows[features]
        scales = scales if scales is None else scales.float()
        if outline.pooling == "mean":
            scales = (1.0 if scales is None else scales) / lengths[bags].float()
        lookups = torch.stack([self._local_features[owners, features], examples, rows])
        counts = owners.bincount(minlength=len(self._columns))
        return batch, owners.argsort(stable=True), counts, lookups, scales

    def __getstate__(self) -> dict[str, Any]:
        if len(self._columns) > 1:
            raise RuntimeError(f"this rank holds only a part of the sharded tables. {WAYS_TO_SAVE}")
        return super().__getstate__()

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedTrainableEmbeddingBags":
        """This rank's copy of its share, in the same process group."""
        memo[id(self._group)] = self._group
        other = memo[id(self)] = object.__new__(type(self))
        other.__setstate__(copy.deepcopy(super().__getstate__(), memo))
        return other

    def _entries(self) -> dict[str, Tensor]:
        """Every rank has every key, and no rank waits for another."""
        entries = {"steps": self._inner.steps, "format": self._inner.format}
        group: Any = weakref.ref(self._group or dist.group.WORLD)
        for table in range(len(self.placement)):
            span = self._spans.get(table, range(0))
            for key, whole in self._outline._arrays(table).items():
                if span:
                    _, own = self._arrays[key]
                else:
                    own = torch.empty_like(whole[:0], device=self._inner.steps.device)
                is_alone = len(self._columns) == 1
                entries[key] = own if is_alone else TableShard(own, span, len(whole), group)
        return entries

    def _copies(
        self, entries: Mapping[str, Tensor], found: Mapping[str, Any]
    ) -> dict[str, tuple[Tensor, Any]]:
        """Release 47f9230 stored only a rank's own tables, and those split by row as DTensors."""
        copies = {}
        for key, own in entries.items():
            source: Any = found.get(key)
            if isinstance(own, TableShard) and not own.span:
                continue
            local = own.local if isinstance(own, TableShard) else own
            if is_dtensor(source):
                (rank,), source = source.device_mesh.get_coordinate(), source.to_local()
                if rank != dist.get_rank(self._group) or source.shape != local.shape:
                    raise ValueError(f"{key} is the shard of another rank or placement")
            elif source is not None and isinstance(own, TableShard):
                source = own.rows_from(source)
            copies[key] = local, source
        return copies


class _Exchange(torch.autograd.Function):
    """An all-to-all along the first dimension, whose gradient is multiplied by `factor`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: Any, received: Any, group: Any, factor: float) -> Tensor:
        ctx.back, ctx.factor = (received, sent, group, 1), factor
        result = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Exchange.apply(grad * ctx.factor, *ctx.back), None, None, None, None


def _span(place: Place, rows: int, ranks: int, rank: int) -> range:
    if place != BY_ROW:
        return range(rows if place == rank else 0)
    part = rows_of_a_part(rows, ranks)
    return range(rows)[rank * part : (rank + 1) * part]


def _check_places(places: Sequence[Place], shapes: Any, settings: Any, group: Any) -> None:
    ranks = dist.get_world_size(group)
    dist.all_gather_object(seen := [None] * ranks, (places, shapes, settings), group)
    if any(each != seen[0] for each in seen):
        raise ValueError("the ranks differ in their tables, settings or placement")
    if len(places) != len(shapes):
        raise ValueError(f"placement has {len(places)} entries for {len(shapes)} tables")
    for table, (place, (rows, _)) in enumerate(zip(places, shapes, strict=True)):
        if not (splits(rows, ranks) if place == BY_ROW else place in range(ranks)):
            raise ValueError(
                f"table {table}, of {rows} rows, cannot go to {place!r} of {ranks} ranks"
            )
