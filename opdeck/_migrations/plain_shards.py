"""Reads release bcdf629's state dicts, which held each rank's shards without their ranges."""

from itertools import accumulate, pairwise

import torch.distributed as dist
from torch import Tensor

from opdeck.ops.all_reduce.functions import gather_dim

Shares = tuple[tuple[tuple[int, int], ...], ...]  # each rank's ranges


def whole_from_plain_shard(
    shard: Tensor, like: Tensor, dim: int, by_heads: Shares, group: dist.ProcessGroup
) -> Tensor:
    """Gathers the whole tensor. Returns `shard` if the shards do not add up to `like`'s shape.

    That release divided attention heads as `by_heads` does, but other features in its own
    proportions.
    """
    others = [list(x.shape[:dim] + x.shape[dim + 1 :]) for x in (shard, like)]
    if shard.dim() != like.dim() or others[0] != others[1] or shard.shape[dim] > like.shape[dim]:
        return shard
    widths, size = [0] * group.size(), like.shape[dim]
    dist.all_gather_object(widths, shard.shape[dim], group)
    shares = by_heads
    if widths != [sum(stop - start for start, stop in ranges) for ranges in by_heads]:
        if sum(widths) != size:
            return shard
        shares = _in_proportion(by_heads, widths)
    shards = gather_dim(shard.to(like.device), dim, widths, group).split(widths, dim)
    whole = shards[0].new_empty(like.shape)
    for held, ranges in zip(shards, shares, strict=True):
        pieces = held.split([stop - start for start, stop in ranges], dim)
        for piece, (start, stop) in zip(pieces, ranges, strict=True):
            whole.narrow(dim, start, stop - start).copy_(piece)
    return whole


def _in_proportion(shares: Shares, widths: list[int]) -> Shares:
    """The ranges in a fused layer, where a rank has the same fraction of each projection."""
    spans = [
        (first[0], last[1] - first[0]) for first, last in zip(shares[0], shares[-1], strict=True)
    ]
    total = sum(widths)
    return tuple(
        tuple((at + size * start // total, at + size * stop // total) for at, size in spans)
        for start, stop in pairwise(accumulate(widths, initial=0))
    )
