"""The inputs on which every kernel for training tables is checked."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal

from .reference import MEAN, NONE, RULES, SUM, moment_shapes


def pair(
    generator: torch.Generator,
    shapes: Sequence[tuple[int, int]],
    features: list[int],
    batch: int = 3,
    *,
    longest: int = 4,
    pooling: int = SUM,
    rule: int = 0,
    dtype: torch.dtype = torch.float32,
    is_weighted: bool = False,
    decay: float = 0.3,
) -> tuple[Sample, Sample]:
    lengths = torch.randint(longest + 1, (len(features), batch), generator=generator)
    parts = [
        torch.randint(shapes[table][0], (int(own.sum()),), generator=generator)
        for table, own in zip(features, lengths, strict=True)
    ]
    kind = torch.int32 if rule % 2 else torch.int64
    indices = torch.cat(parts).to(kind)
    offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0)).to(kind)
    scales = normal(generator, len(indices), dtype=torch.float32) if is_weighted else None
    tables = [normal(generator, *shape, dtype=dtype) for shape in shapes]
    moments = [normal(generator, *s, dtype=torch.float32) ** 2 for s in moment_shapes(tables, rule)]
    widths = [shapes[table][1] for table in features]
    shape = (len(indices), widths[0]) if pooling == NONE else (batch, sum(widths))
    grad, request = normal(generator, *shape, dtype=torch.float32), (indices, offsets, scales)
    label = f"{RULES[rule]}, {dtype}, pooling {pooling}, tables {list(shapes)}"
    state = (tables, moments, torch.tensor(4), grad)
    args = (*state, features, *request, pooling, rule, 0.1, 1e-2, decay, 0.9, 0.999)
    # Rounding at random may miss by a whole unit, even one below the smallest normal value.
    stepping = Sample("update_rows_", args, label, atol=2.0**-24)
    return Sample("pool_rows", (tables, features, *request, pooling), label), stepping


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    mixed, alike, features = [(5, 83), (40, 16)], [(5, 20), (40, 20)], [1, 0, 1]
    yield from pair(generator, mixed, features, rule=2, is_weighted=True)
    yield from pair(generator, alike, features, rule=3, pooling=MEAN, dtype=torch.float16)
    if quick:
        return
    for rule, (number, dtype) in itertools.product(range(len(RULES)), enumerate(FLOAT_TYPES)):
        pooling, decay = (rule + number) % 3, 0.3 * (number % 2)
        shapes = alike if pooling == NONE else mixed
        yield from pair(
            generator, shapes, features, pooling=pooling, rule=rule, dtype=dtype, decay=decay
        )
    yield from pair(generator, [(30, 1024)], [0], 8, longest=20, rule=2, pooling=MEAN)  # threads
    yield from pair(generator, [(1, 1), (3, 70)], [0], rule=1)
    yield from pair(generator, alike, features, 0)
    yield from pair(generator, alike, features, longest=0, pooling=MEAN)
    for argument, value in ((2, -1), (2, 40), (3, 1000), (3, -7)):
        pooled, stepping = pair(generator, mixed, features, rule=3)
        pooled.args[argument][1] = value  # the two share their request
        yield from (pooled, stepping)
