"""Decides how a call gets onto a graph: what to do next, and with how large a KV cache."""

import enum
from typing import NamedTuple

from opdeck.parallel.ranks.group import TensorParallelGroup

from .capturing import OTHER_RANK_HAS_NO_GRAPH
from .decoder import Decoder, DecodeRequest, PaddingCost

ANY_LENGTH = 1 << 30


class Plan(enum.IntEnum):
    """What a rank is about to do. If ranks differ, all follow the earliest of these."""

    NO_GRAPH = enum.auto()
    LATER = enum.auto()
    TRACE = enum.auto()
    CAPTURE = enum.auto()
    REPLAY = enum.auto()


class Entry(NamedTuple):
    """How a request gets onto a graph: in an idle `decoder`, or a new one of that `capacity`."""

    request: DecodeRequest
    decoder: Decoder | None
    capacity: int
    plan: Plan


def as_on_every_rank(
    entry: Entry | str, may_enter_later: bool, group: TensorParallelGroup
) -> tuple[Entry | str, bool]:
    """Makes the ranks agree on a plan, since a capture runs the model's collectives too.

    A string in place of an entry is the reason why there is no graph. Returns the agreed values of
    the first two arguments.
    """
    if isinstance(entry, str):
        own = [Plan.LATER if may_enter_later else Plan.NO_GRAPH, 0]
    else:
        own = [entry.plan, 0 if entry.decoder is None else entry.decoder.capacity]
    everyones = group.exchange(own)
    if all(each == own for each in everyones):
        return entry, may_enter_later
    plan = Plan(min(plan for plan, _ in everyones))
    if isinstance(entry, str):
        return entry, plan == Plan.LATER
    if plan <= Plan.LATER:
        return OTHER_RANK_HAS_NO_GRAPH, plan == Plan.LATER
    return entry._replace(decoder=None, plan=min(plan, Plan.CAPTURE)), False


def capacities(request: DecodeRequest, most_tokens: int, steps: int) -> tuple[int, int, int]:
    """The smallest idle cache to reuse, the capacity of a new one, and the largest to reuse.

    A new cache has room for the `steps` that remain, up to about 512 tokens for one sequence. It
    then grows to twice its length, or when it is long by 1,024 tokens or a quarter. Where unused
    slots cost time, it grows by 64 tokens or a quarter.

    A capture needs one slot to spare, to show that the model ignores the unused ones.
    """
    length = request.length + most_tokens
    if request.padding_cost is PaddingCost.NONE:
        return 0, ANY_LENGTH, ANY_LENGTH
    if request.padding_cost is PaddingCost.TIME:
        granule, extra, excess = 32, max(64, length // 4), 1.5
    else:
        granule, excess = max(32, 256 // len(request.tokens)), 8
        extra = max(2 * granule, min(length, 1024), length // 4)
    usual = length + min(steps, extra)
    usual += -usual % granule
    return length + min(steps, granule), usual, int(excess * usual)
