"""The gradients of trainable tables: as they arrive, as sparse tensors, and joined for a step."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck.ops._common.transfers import integers_on
from opdeck.ops.embedding.layout import MEAN, NONE

from .requests import indices_per_feature


class RowGradient(NamedTuple):
    """A request and the gradient of its result, as `update_rows_` takes them."""

    grad: Tensor
    features: list[int]  # each feature's table
    indices: Tensor
    offsets: Tensor
    scales: Tensor | None
    pooling: int


class LookupGradient(NamedTuple):
    gradient: RowGradient
    tables: Sequence[Tensor]  # those that were read
    trains: Sequence[bool]  # for each table


class FeatureGradient(NamedTuple):
    """One feature's share of a `RowGradient`."""

    table: int
    indices: Tensor
    lengths: Tensor
    scales: Tensor | None
    grad: Tensor  # a row for each bag, or without pooling for each index
    pooling: int

    def per_index(self) -> Tensor:
        """The gradient of each row that was read."""
        if self.pooling == NONE:
            return self.grad
        grad = self.grad / self.lengths.clamp(min=1)[:, None] if self.pooling == MEAN else self.grad
        grad = grad[torch.repeat_interleave(self.lengths, output_size=len(self.indices))]
        return grad if self.scales is None else grad * self.scales[:, None]

    def emptied(self) -> "FeatureGradient":
        """The same bags, with no index in them."""
        grad = self.grad[:0] if self.pooling == NONE else self.grad
        lengths = torch.zeros_like(self.lengths)
        return self._replace(indices=self.indices[:0], lengths=lengths, scales=None, grad=grad)


@dataclass
class PendingGradients:
    """The gradients that one backward pass has collected for one module's tables."""

    lookups: list[LookupGradient] = field(default_factory=list)
    direct: list[tuple[int, Tensor]] = field(default_factory=list)
    """A table's number, and a dense or sparse gradient that autograd gave to its parameter."""
    after_step: list[Callable[[], None]] = field(default_factory=list)

    def extend(self, other: "PendingGradients") -> None:
        self.lookups += other.lookups
        self.direct += other.direct
        self.after_step += other.after_step

    def joined(self, tables: Sequence[Tensor]) -> list[RowGradient]:
        """The same gradients, with no table in two entries, so that each row steps once."""
        for lookup in self.lookups:
            if not are_the_same(lookup.tables, tables):
                raise RuntimeError("a table was replaced between its lookup and its step")
        if len(self.lookups) == 1 and not self.direct and all(self.lookups[0].trains):
            return [self.lookups[0].gradient]
        lookups, trained = [], set[int]()
        for gradient, _, trains in self.lookups:
            parts = split_by_feature(gradient, tables)
            lookups.append([part if trains[part.table] else part.emptied() for part in parts])
            trained.update(part.table for part in parts if trains[part.table])
        direct = sorted({table for table, _ in self.direct})
        result = [self._with_direct(table, lookups) for table in direct]
        trained.difference_update(direct)
        if features := [own for own in zip(*lookups, strict=True) if own[0].table in trained]:
            result.append(_as_one_batch(features))
        return result

    def _with_direct(self, table: int, lookups: list[list[FeatureGradient]]) -> RowGradient:
        pairs = [_rows_of(grad) for number, grad in self.direct if number == table]
        for parts in lookups:
            pairs += [(part.indices, part.per_index()) for part in parts if part.table == table]
        indices, grad = (torch.cat(each) for each in zip(*pairs, strict=True))
        offsets = integers_on(indices.device, [0, len(indices)])
        return RowGradient(grad, [table], indices, offsets, None, NONE)


def are_the_same(tables: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    return len(tables) == len(others) and all(map(operator.is_, tables, others))


def split_by_feature(gradient: RowGradient, tables: Sequence[Tensor]) -> list[FeatureGradient]:
    grad, features, indices, offsets, scales, pooling = gradient
    counts = indices_per_feature(len(features), offsets)
    lengths = offsets.diff().long().view(len(features), (len(offsets) - 1) // len(features))
    widths = [tables[table].shape[1] for table in features]
    grads = grad.split(counts) if pooling == NONE else grad.split(widths, 1)
    factors = [None] * len(features) if scales is None else scales.float().split(counts)
    parts = zip(features, indices.long().split(counts), lengths, factors, grads, strict=True)
    return [FeatureGradient(*part, pooling) for part in parts]


def sparse_gradients(
    gradient: RowGradient, tables: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """For each table that is wanted. One with no feature gets an empty one, as DDP requires."""
    by_table: list[list[FeatureGradient]] = [[] for _ in tables]
    for part in split_by_feature(gradient, tables):
        by_table[part.table].append(part)
    return [
        _sparse(table, parts) if is_wanted else None
        for table, parts, is_wanted in zip(tables, by_table, wanted, strict=True)
    ]


def _sparse(table: Tensor, parts: Sequence[FeatureGradient]) -> Tensor:
    indices = [table.new_empty(0, dtype=torch.int64), *(part.indices for part in parts)]
    values = [table.detach()[:0], *(part.per_index().to(table.dtype) for part in parts)]
    return torch.sparse_coo_tensor(
        torch.cat(indices)[None], torch.cat(values), table.shape, check_invariants=False
    )


def _rows_of(grad: Tensor) -> tuple[Tensor, Tensor]:
    if grad.is_sparse and grad.sparse_dim() == 1:
        grad = grad.float().coalesce()
        return grad.indices()[0], grad.values()
    return torch.arange(len(grad), device=grad.device), grad.to_dense().float()


def _as_one_batch(features: Sequence[Sequence[FeatureGradient]]) -> RowGradient:
    """`features` has each feature's share of each lookup. The lookups' bags go end to end."""
    parts = [part for own in features for part in own]
    pooling, scales = parts[0].pooling, None
    if pooling == NONE:
        grad = torch.cat([part.grad for part in parts])
    else:
        lookups = zip(*features, strict=True)
        grad = torch.cat([torch.cat([part.grad for part in own], 1) for own in lookups])
    if any(part.scales is not None for part in parts):
        scales = torch.cat(
            [grad.new_ones(len(p.indices)) if p.scales is None else p.scales for p in parts]
        )
    indices = torch.cat([part.indices for part in parts])
    offsets = F.pad(torch.cat([part.lengths for part in parts]).cumsum(0), (1, 0))
    return RowGradient(grad, [own[0].table for own in features], indices, offsets, scales, pooling)
