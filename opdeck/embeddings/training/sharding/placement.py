"""Which ranks hold which trainable tables."""

from collections.abc import Sequence

BY_ROW = "rows"
Place = int | str  # a table's rank, or BY_ROW


def plan_placement(
    shapes: Sequence[Sequence[int]], lookups: Sequence[float], ranks: int
) -> list[Place]:
    """For each table a rank, or "rows" for an equal shard on every rank.

    A table has two costs: its fraction of all stored values, and of all values looked up. If either
    is above `0.5 / ranks`, the table is sharded by row. The others are placed in order of falling
    cost, each on the rank whose larger total cost is then the lowest.
    """
    if len(lookups) != len(shapes):
        raise ValueError(f"lookups has {len(lookups)} entries for {len(shapes)} tables")
    sizes = [rows * width for rows, width in shapes]
    work = [count * width for count, (_, width) in zip(lookups, shapes, strict=True)]
    total_size, total_work = sum(sizes), sum(work) or 1
    costs = [(size / total_size, own / total_work) for size, own in zip(sizes, work, strict=True)]

    loads = [(0.0, 0.0)] * ranks
    places: list[Place] = [BY_ROW] * len(shapes)
    for table in sorted(range(len(shapes)), key=lambda table: -max(costs[table])):
        is_large = ranks > 1 and max(costs[table]) > 0.5 / ranks
        if is_large and can_shard_by_row(shapes[table][0], ranks):
            continue
        size_cost, work_cost = costs[table]
        with_table = [(size + size_cost, own + work_cost) for size, own in loads]
        rank = min(range(ranks), key=lambda rank: max(with_table[rank]))
        places[table], loads[rank] = rank, with_table[rank]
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
        if place == BY_ROW:
            if not can_shard_by_row(rows, ranks):
                raise ValueError(f"table {table} has too few rows ({rows}) for {ranks} shards")
        elif place not in range(ranks):
            raise ValueError(
                f"table {table} must be placed on a rank below {ranks} or by {BY_ROW!r}, "
                f"not on {place!r}"
            )
