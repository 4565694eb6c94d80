"""Inference tables that are sharded table-wise over a process group."""

import operator
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from opdeck._utils.bits import bit_cast
from opdeck.embeddings.collectives import all_gather, rank_and_size
from opdeck.op_builder.checks import refusal
from opdeck.ops.embedding import EmbeddingTable, bounds
from opdeck.ops.embedding.operators import batch_size

from .storage import LookupModule
from .table_batched import TableBatchedEmbedding

_SUMMARY_SIZE = 5  # of the summary that `_look_up` returns


class ShardedTableBatchedEmbedding(LookupModule):
    """A `TableBatchedEmbedding` whose tables are divided among the ranks of a process group.

    Each rank copies only its own tables, and its state dict holds only those. All ranks pass the
    same request, and all get the whole result. A call takes two all-gathers and waits for the
    device, so it is not a single graph under `torch.compile`.

    Args:
        embedding: The whole module, which is the same on every rank. If it is memory-mapped, a rank
            reads only its own tables from the file.
        group: The process group. The default is all ranks.
        placement: Each table's rank in `group`. By default, the ranks get about the same number of
            bytes.
        device: The device for this rank's tables. The default is that of `embedding`.
    """

    _DERIVED = ("_fingerprint",)

    def __init__(
        self,
        embedding: TableBatchedEmbedding,
        group: "dist.ProcessGroup | None" = None,
        placement: Sequence[int] | None = None,
        *,
        device: torch.device | str | None = None,
    ) -> None:
        rank, ranks = rank_and_size(group)
        device = embedding.weights.device if device is None else torch.device(device)
        super().__init__(embedding._plan, embedding.output_dtype, embedding.on_bad_index, device)
        self._group, self._rank = group, rank
        self.placement = _checked_placement(placement, self.tables, ranks)
        self._features: list[list[int]] = [[] for _ in range(ranks)]  # those of each rank
        for feature, table in enumerate(self.feature_table_map):
            self._features[self.placement[table]].append(feature)
        self.local = self._own_tables(embedding, device)
        self._derive()

    def _derive(self) -> None:
        self._fingerprint = hash((self.tables, self.feature_table_map, self.placement))

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Look up a request, as `TableBatchedEmbedding.forward` does.

        If the ranks' requests differ, or if one rank raises, all ranks raise.
        """
        with torch.autocast("cpu", enabled=False):  # its torch.cat refuses the other 16-bit type
            return self._forward(indices, offsets, per_sample_weights)

    def _forward(self, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        try:
            part, sizes, summary, bad_bags = self._look_up(indices, offsets, weights)
        except Exception:
            all_gather(self._status.new_full((_SUMMARY_SIZE,), -1), self._group)
            raise
        summaries = torch.stack(all_gather(summary, self._group)).cpu()
        if (summaries[:, 0] < 0).any():
            failed = int((summaries[:, 0] < 0).nonzero()[0])
            raise RuntimeError(f"opdeck: rank {failed} refused its embedding request")
        if (summaries[:, 1:] != summaries[0, 1:]).any():
            raise RuntimeError(
                "opdeck: every rank must pass the same indices, offsets and weights to the same "
                "tables and placement"
            )
        bad_indices = int(summaries[:, 0].sum())
        if bad_indices and not self._skips:
            self._raise_for_bad_index(indices, offsets)
        if bad_indices or bad_bags:
            self._status += self._status.new_tensor([bad_indices, bad_bags])
        if bad_bags and self.pooling == "none":
            return part.new_zeros(len(indices), self._plan.output_width)
        return self._assemble(part, sizes)

    def _own_tables(
        self, whole: TableBatchedEmbedding, device: torch.device
    ) -> TableBatchedEmbedding | None:
        used = [self.feature_table_map[f] for f in self._features[self._rank]]
        tables = sorted(set(used))
        if not tables:
            return None
        return TableBatchedEmbedding.from_quantized(
            [whole.quantized_rows(t) for t in tables],
            [self.tables[t].bits for t in tables],
            [self.tables[t].width for t in tables],
            pooling=self.pooling,
            feature_table_map=[tables.index(t) for t in used],
            index_remapping=[whole.index_remapping(t) for t in tables],
            output_dtype=self.output_dtype,
            on_bad_index="skip",
            device=device,
        )

    def _look_up(
        self, indices: Tensor, offsets: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, list[int], Tensor, int]:
        """Looks up this rank's features.

        Returns:
            This rank's part of the result; each feature's number of columns in the whole result, or
            of rows without pooling; a summary for the other ranks, which has the number of bad
            indices and then values that must be equal on all ranks; and the number of bad bags.
        """
        count, own = len(self.feature_table_map), self._features[self._rank]
        pooled = self.pooling != "none"
        batch = batch_size(count, indices, offsets, weights, pooled)
        bad = bounds.bad_bags(offsets, len(indices))
        bad_bags = int(bad.sum())
        if bad_bags and not self._skips:
            fault = bounds.describe_bad_bag(self.feature_table_map, offsets, len(indices))
            raise refusal(fault)
        lengths = offsets.long().diff().masked_fill(bad if pooled else bad.any(), 0)
        lengths, starts = lengths.view(count, batch), offsets[:-1].reshape(count, batch)
        counts = lengths.sum(1).tolist()

        def own_share(values: Tensor) -> Tensor:
            if bad_bags or not batch:  # a feature's good bags are then not one slice
                return values[bounds.positions_in(starts[own].ravel(), lengths[own].ravel())[0]]
            firsts = starts[:, 0].tolist()
            return torch.cat([values[firsts[f] : firsts[f] + counts[f]] for f in own])

        part = indices.new_empty((batch, 0) if pooled else (0, 0), dtype=self.output_dtype)
        bad_indices = 0
        if self.local is not None:
            self.local.output_dtype = self.output_dtype
            self.local.reset_counts()
            own_offsets = torch.cat([lengths.new_zeros(1), lengths[own].ravel().cumsum(0)])
            own_weights = None if weights is None else own_share(weights)
            part = self.local(own_share(indices), own_offsets, own_weights)
            bad_indices = self.local.bad_indices
        digest = _digest(indices, offsets, weights)
        summary = [bad_indices, self._fingerprint, batch, len(indices), digest]
        sizes = self._plan.widths if pooled else counts
        return part, sizes, self._status.new_tensor(summary), bad_bags

    def _assemble(self, part: Tensor, sizes: list[int]) -> Tensor:
        # Features lie along the columns when pooled, and along the rows when not.
        dim = 0 if self.pooling == "none" else 1
        across = self._plan.output_width if dim == 0 else len(part)
        totals = [sum(sizes[f] for f in features) for features in self._features]
        padded = part.new_zeros(max(1, max(totals) * across))  # all_gather needs equal sizes
        padded[: part.numel()] = part.ravel()
        pieces: dict[int, Tensor] = {}
        gathered = all_gather(padded, self._group)
        for features, total, flat in zip(self._features, totals, gathered, strict=True):
            block = flat[: total * across].view((total, across) if dim == 0 else (across, total))
            if features:
                own = block.split([sizes[f] for f in features], dim)
                pieces.update(zip(features, own, strict=True))
        return torch.cat([pieces[f] for f in sorted(pieces)], dim)

    def _raise_for_bad_index(self, indices: Tensor, offsets: Tensor) -> None:
        """Only a table's owner has its remapping, so each rank describes its own bad indices."""
        batch = (len(offsets) - 1) // len(self.feature_table_map)
        found = []
        if self.local is not None:
            for f, own in zip(self._features[self._rank], self.local._plan.features(), strict=True):
                span = range(int(offsets[f * batch]), int(offsets[(f + 1) * batch]))
                feature = own._replace(table=self.feature_table_map[f])
                if text := bounds.describe_bad_index(
                    f, feature, self.local.remapping, indices, span
                ):
                    found.append((f, text))
        gathered: list[list[tuple[int, str]]] = [[] for _ in self._features]
        dist.all_gather_object(gathered, found, self._group)
        _, first_message = min(entry for entries in gathered for entry in entries)
        raise refusal(first_message)


def _checked_placement(
    placement: Sequence[int] | None, tables: Sequence[EmbeddingTable], ranks: int
) -> tuple[int, ...]:
    if placement is None:
        placement = _balanced([table.rows * table.row_bytes + 1 for table in tables], ranks)
    if len(placement) != len(tables) or not all(0 <= rank < ranks for rank in placement):
        raise ValueError(
            f"placement must give each of the {len(tables)} tables a rank below {ranks}, "
            f"not {list(placement)}"
        )
    return tuple(map(operator.index, placement))


def _balanced(sizes: list[int], ranks: int) -> list[int]:
    """Largest first, each to the emptiest rank."""
    loads, placement = [0] * ranks, [0] * len(sizes)
    for table in sorted(range(len(sizes)), key=lambda t: -sizes[t]):
        placement[table] = loads.index(min(loads))
        loads[placement[table]] += sizes[table]
    return placement


def _digest(indices: Tensor, offsets: Tensor, weights: Tensor | None) -> int:
    """A hash of the request. It uses integer sums, which are the same on every rank."""
    parts = [indices, offsets]
    if weights is not None:
        parts.append(bit_cast(weights.detach().float().contiguous(), torch.int32))
    odd = torch.arange(1, 2 * max(map(len, parts)), 2, device=indices.device)
    return hash(tuple(int((part * odd[: len(part)]).sum()) for part in parts))
