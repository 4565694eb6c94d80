"""Sends each lookup to the rank that holds its row, and the results back."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from opdeck.embeddings.plan import Plan

from .placement import BY_ROW, Place, rows_per_shard


class RoutedRequest(NamedTuple):
    """A request's lookups, one for each index."""

    batch: int
    order: Tensor  # sorts them by rank
    counts: Tensor  # for each rank
    lookups: Tensor  # [3, n]: the feature on that rank, the example, and the row of its shard
    scales: Tensor | None  # per-sample weights, over the bag's length for a mean


class Routes:
    """Where each feature's rows are under a placement, and which columns each rank computes."""

    def __init__(
        self, plan: Plan, placement: Sequence[Place], ranks: int, device: torch.device
    ) -> None:
        def on_device(values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
            return torch.tensor(values, dtype=torch.int64, device=device)

        self._is_mean = plan.pooling == "mean"
        places = [placement[table] for table in plan.feature_table_map]
        is_held = [[place in (rank, BY_ROW) for place in places] for rank in range(ranks)]
        self._local_features = on_device(is_held).cumsum(1) - 1

        edges = list(accumulate(plan.widths, initial=0))
        self.width = edges[-1]
        self.columns = []  # those of the pooled result that each rank adds to
        for held in is_held:
            features = [feature for feature, is_own in enumerate(held) if is_own]
            self.columns.append(on_device([c for f in features for c in range(*edges[f : f + 2])]))

        first_ranks, shard_rows = [], []
        for place, table in zip(places, plan.feature_table_map, strict=True):
            rows = plan.tables[table].rows
            first_ranks.append(0 if place == BY_ROW else int(place))
            shard_rows.append(rows_per_shard(rows, ranks) if place == BY_ROW else rows)
        self._first_ranks, self._shard_rows = on_device(first_ranks), on_device(shard_rows)

    def route(
        self, batch: int, indices: Tensor, offsets: Tensor, scales: Tensor | None
    ) -> RoutedRequest:
        """Finds the rank and the local row of each index of a validated request."""
        lengths = offsets.diff().long()
        bags = torch.repeat_interleave(lengths, output_size=len(indices))
        features, examples = bags // max(batch, 1), bags % max(batch, 1)
        shard_rows = self._shard_rows[features]
        owners, rows = self._first_ranks[features] + indices // shard_rows, indices % shard_rows
        scales = scales if scales is None else scales.float()
        if self._is_mean:
            scales = (1.0 if scales is None else scales) / lengths[bags].float()
        lookups = torch.stack([self._local_features[owners, features], examples, rows])
        counts = owners.bincount(minlength=len(self.columns))
        return RoutedRequest(batch, owners.argsort(stable=True), counts, lookups, scales)


class _Context(Protocol):
    reverse: tuple[list[int], list[int], "dist.ProcessGroup | None"]
    factor: float


class AllToAll(torch.autograd.Function):
    """A differentiable all-to-all along dimension 0. Its gradient is multiplied by `factor`."""

    @staticmethod
    def forward(
        ctx: _Context,
        x: Tensor,
        sent: list[int],
        received: list[int],
        group: "dist.ProcessGroup | None",
        factor: float,
    ) -> Tensor:
        ctx.reverse, ctx.factor = (received, sent, group), factor
        result = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return AllToAll.apply(grad * ctx.factor, *ctx.reverse, 1), None, None, None, None
