"""Which ranks hold which trainable tables."""

from collections.abc import Sequence

BY_ROW = "rows"
Place = int | str  # a table's rank, or BY_ROW


def plan_placement(
    shapes: Sequence[Sequence[int]], lookups: Sequence[float], ranks: int
) -> list[Place]:
    """For each table a rank, or "rows" for an even shard on every rank.

    A table weighs its share of all bytes and its share of all values looked up. The heaviest goes
    first, to the rank whose larger share it leaves the lowest. One that is more than half a rank's
    due of either is sharded by row.
    """
    sizes = [rows * width for rows, width in shapes]
    work = [count * shape[1] for count, shape in zip(lookups, shapes, strict=True)]
    all_sizes, all_work = sum(sizes), sum(work) or 1
    shares = [(size / all_sizes, own / all_work) for size, own in zip(sizes, work, strict=True)]
    loads, places = [(0.0, 0.0)] * ranks, list[Place]([BY_ROW] * len(shapes))
    for table in sorted(range(len(shapes)), key=lambda table: -max(shares[table])):
        is_heavy = ranks > 1 and max(shares[table]) > 0.5 / ranks
        if not (is_heavy and can_shard_by_row(shapes[table][0], ranks)):
            after = [(size + shares[table][0], own + shares[table][1]) for size, own in loads]
            places[table] = rank = min(range(ranks), key=lambda rank: max(after[rank]))
            loads[rank] = after[rank]
    return places


def rows_per_shard(rows: int, ranks: int) -> int:
    """As DTensor shards them: the last rank may have fewer."""
    return -(-rows // ranks)


def can_shard_by_row(rows: int, ranks: int) -> bool:
    """Whether every rank would get a row."""
    return rows_per_shard(rows, ranks) * (ranks - 1) < rows


def rows_on_rank(place: Place, rows: int, ranks: int, rank: int) -> range:
    if place != BY_ROW:
        return range(rows if place == rank else 0)
    size = rows_per_shard(rows, ranks)
    return range(rows)[rank * size : (rank + 1) * size]


def check_placement(
    placement: Sequence[Place], shapes: Sequence[Sequence[int]], ranks: int
) -> None:
    if len(placement) != len(shapes):
        raise ValueError(f"placement has {len(placement)} entries for {len(shapes)} tables")
    for table, (place, (rows, _)) in enumerate(zip(placement, shapes, strict=True)):
        if not (can_shard_by_row(rows, ranks) if place == BY_ROW else place in range(ranks)):
            raise ValueError(
                f"table {table}, of {rows} rows, cannot go to {place!r} of {ranks} ranks"
            )
