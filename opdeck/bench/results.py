"""What a benchmark suite reports."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

OURS = "opdeck"


@dataclass(frozen=True)
class Case:
    """Median seconds a call for each contender, from one interleaved run.

    `limit` names the entry that is the hardware's bound and no peer, such as a copy of the same
    bytes. Contenders whose names start with "opdeck" are ours. `figures` holds anything else
    measured, with the unit in the key.
    """

    name: str
    seconds: dict[str, float]
    limit: str | None = None
    figures: Mapping[str, float | str] = field(default_factory=dict)

    @property
    def speedup(self) -> float | None:
        """Against the fastest peer."""
        peers = [s for n, s in self.seconds.items() if n != self.limit and not n.startswith(OURS)]
        return min(peers) / self.seconds[OURS] if peers and OURS in self.seconds else None


@dataclass(frozen=True)
class Goal:
    name: str
    measured: float
    bound: float
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.measured <= self.bound if self.at_most else self.measured >= self.bound


def with_goal(case: Case, peer: str, speedup: float) -> Iterator[Case | Goal]:
    """The case, and its target if the peer ran."""
    yield case
    if case.speedup:
        yield Goal(f"{case.name}, against {peer}", case.speedup, speedup)


def short_name(source: str) -> str:
    """A model's name without its owner or its parent folders."""
    return source.rstrip("/").rpartition("/")[2]


def speedup_goals(
    name: str, cases: Sequence[Case], mean: float, worst: float | None = None
) -> Iterator[Goal]:
    speedups = [case.speedup for case in cases if case.speedup]
    if speedups:
        yield Goal(f"{name}: speed-up, geometric mean", statistics.geometric_mean(speedups), mean)
        if worst:
            yield Goal(f"{name}: speed-up, worst case", min(speedups), worst)
