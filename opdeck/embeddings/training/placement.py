"""Which ranks hold which trainable tables."""

from collections.abc import Sequence

BY_ROW = "rows"
Place = int | str


def plan_placement(
    shapes: Sequence[Sequence[int]], lookups: Sequence[float], ranks: int
) -> list[Place]:
    """For each table a rank, or "rows" for an even part on every rank.

    A table weighs its share of all bytes and its share of all values looked up. The heaviest goes
    first, to the rank whose larger share it leaves the lowest. One that is more than half a rank's
    due of either is split.
    """
    sizes = [rows * width for rows, width in shapes]
    work = [count * shape[1] for count, shape in zip(lookups, shapes, strict=True)]
    all_sizes, all_work = sum(sizes), sum(work) or 1
    shares = [(size / all_sizes, own / all_work) for size, own in zip(sizes, work, strict=True)]
    loads, places = [(0.0, 0.0)] * ranks, list[Place]([BY_ROW] * len(shapes))
    for table in sorted(range(len(shapes)), key=lambda table: -max(shares[table])):
        if ranks == 1 or max(shares[table]) <= 0.5 / ranks or not splits(shapes[table][0], ranks):
            after = [(size + shares[table][0], own + shares[table][1]) for size, own in loads]
            places[table] = rank = min(range(ranks), key=lambda rank: max(after[rank]))
            loads[rank] = after[rank]
    return places


def rows_of_a_part(rows: int, ranks: int) -> int:
    """As DTensor cuts them."""
    return -(-rows // ranks)


def splits(rows: int, ranks: int) -> bool:
    """Whether every rank would get a row."""
    return rows_of_a_part(rows, ranks) * (ranks - 1) < rows
