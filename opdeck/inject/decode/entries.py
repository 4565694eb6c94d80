"""The ways onto a graph: what to do next, with how much room, and on which ranks."""

import enum
from typing import NamedTuple

from opdeck.parallel.ranks.group import TensorParallelGroup

from .capturing import OTHER_RANK_HAS_NO_GRAPH
from .decoder import Decoder, DecodeRequest, PaddingCost

ANY_LENGTH = 1 << 30


class Plan(enum.IntEnum):
    """What a rank is about to do. The ranks follow the one that is furthest from a replay."""

    NO_GRAPH = enum.auto()
    LATER = enum.auto()
    TRACE = enum.auto()
    CAPTURE = enum.auto()
    REPLAY = enum.auto()


class Entry(NamedTuple):
    """A way onto a graph: in an idle decoder, or else in a new one of that `capacity`."""

    request: DecodeRequest
    decoder: Decoder | None
    capacity: int
    plan: Plan


def as_on_every_rank(
    entry: Entry | str, may_enter_later: bool, group: TensorParallelGroup
) -> tuple[Entry | str, bool]:
    """A capture runs the collectives too, so the ranks make theirs together or not at all."""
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
    """The least room worth entering, what a new cache gets, and the most worth entering.

    A new one gets more for more, as a list does. A capture needs a place to spare, to show that the
    model ignores the empty ones.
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
