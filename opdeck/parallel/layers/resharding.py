"""Moves activations between ranks where a weight is not stored by heads.

DTensor's `Shard` describes only the division of `torch.chunk`. With 9 heads on two ranks, or with a
fused projection, a chunk is not a rank's heads. The weight is stored in chunks anyway, and the
layer's activations are redistributed at the cost of one more all-gather.
"""

import torch
from torch import Tensor, nn

from opdeck.parallel.collectives.mappings import (
    copy_to_tensor_parallel_region,
    gather_from_tensor_parallel_region,
)
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.shards.spec import RangesByRank, length, take_shard

from .base import AroundForward


class _Reshard(AroundForward):
    def __init__(
        self, group: TensorParallelGroup, source: RangesByRank, target: RangesByRank
    ) -> None:
        self.group, self.source, self.target = group, source, target
        self._widths = list(map(length, source))

    def _arguments(self) -> tuple[object, ...]:
        return self.group, self.source, self.target

    def _reshard(self, module: nn.Module, x: Tensor) -> Tensor:
        whole = gather_from_tensor_parallel_region(x, self.group, self._widths)
        whole = copy_to_tensor_parallel_region(whole, self.group)
        if len(ranges := self.target[self.group.rank]) > 1:
            return take_shard(whole, -1, ranges)
        return whole[..., slice(*ranges[0])].clone(memory_format=torch.contiguous_format)


class ReshardOutputs(_Reshard, kind="reshard outputs"):
    after = _Reshard._reshard


class ReshardInputs(_Reshard, kind="reshard inputs"):
    before = _Reshard._reshard
