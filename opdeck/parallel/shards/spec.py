"""Shard specs: the ranges of a parameter that each rank stores, and those that it computes on."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from opdeck.parallel.pickling import TensorParallelPart

Range = tuple[int, int]
Ranges = tuple[Range, ...]  # one rank's ranges, which are several for a fused projection
RangesByRank = tuple[Ranges, ...]


@dataclass(frozen=True)
class ShardSpec(TensorParallelPart, kind="shard spec"):
    dim: int
    size: int  # of the whole, along `dim`
    held: RangesByRank  # what each rank stores
    wanted: RangesByRank  # what the code around the layer computes on, such as whole heads

    def _arguments(self) -> tuple[object, ...]:
        return self.dim, self.size, self.held, self.wanted

    @property
    def is_in_chunks(self) -> bool:
        return self.held == one_range_per_rank(chunks(self.size, len(self.held)))


def divide(count: int, parts: int) -> list[Range]:
    """Consecutive ranges that differ in length by one at most, the longer ones first."""
    edges = [part * (count // parts) + min(part, count % parts) for part in range(parts + 1)]
    return list(pairwise(edges))


def divide_features(count: int, parts: int) -> list[Range]:
    """Like `divide`, with boundaries between quantization groups if the parts stay balanced."""
    unit = next((n for n in (128, 64, 32) if count % n == 0 and count >= 8 * n * parts), 1)
    return [(start * unit, stop * unit) for start, stop in divide(count // unit, parts)]


def chunks(count: int, parts: int) -> list[Range]:
    """The only ranges that DTensor's `Shard` can describe. The last ones may be empty."""
    step = -(-count // parts)
    return list(pairwise(min(part * step, count) for part in range(parts + 1)))


def chunks_if_nonempty(otherwise: list[Range]) -> list[Range]:
    """The same total divided into chunks, or `otherwise` if that would leave a rank nothing."""
    found = chunks(otherwise[-1][1], len(otherwise))
    return found if found[-1][0] < found[-1][1] else otherwise


def one_range_per_rank(ranges: Sequence[Range]) -> RangesByRank:
    return tuple((one,) for one in ranges)


def length(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def take_shard(whole: Tensor, dim: int, ranges: Ranges) -> Tensor:
    """A copy, which does not keep `whole` alive."""
    return torch.cat([whole.narrow(dim, a, b - a) for a, b in ranges], dim).contiguous()


def join(shards: Sequence[Tensor], dim: int, held: RangesByRank) -> Tensor:
    """The whole tensor from every rank's shard. Ranks may hold the same range."""
    pieces: dict[Range, Tensor] = {}
    for shard, ranges in zip(shards, held, strict=True):
        pieces.update(zip(ranges, shard.split([b - a for a, b in ranges], dim), strict=True))
    return torch.cat([pieces[key] for key in sorted(pieces)], dim)
