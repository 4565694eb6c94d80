"""The inputs on which every kernel for training tables is checked."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from opdeck._utils.tensors import FLOAT_TYPES, HALF_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal, scaled_rows, with_gaps
from opdeck.ops.embedding.layout import MEAN, NONE, SUM

from .reference import RULES, Settings, moment_shapes

# Each is far from any default, and large enough to move a 16-bit row.
_BOLD = Settings(lr=0.1, eps=1e-2, decay=0.3, beta1=0.7, beta2=0.8)
_OTHER = Settings(lr=0.5, eps=0.2, decay=0.0, beta1=0.9, beta2=0.999)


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
    is_strided: bool = False,
    step: int = 4,
    settings: Settings = _BOLD,
) -> tuple[Sample, Sample]:
    """A sample of `pool_rows` and one of `update_rows_`, which share their tables and request."""
    lengths = torch.randint(longest + 1, (len(features), batch), generator=generator)
    parts = [
        torch.randint(shapes[table][0], (int(own.sum()),), generator=generator)
        for table, own in zip(features, lengths, strict=True)
    ]
    for table, part in zip(features, parts, strict=True):
        part[-1:] = shapes[table][0] - 1  # the table's last row
    kind = torch.int32 if rule % 2 else torch.int64
    indices = torch.cat(parts).to(kind)
    offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0)).to(kind)
    scales = normal(generator, len(indices), dtype=torch.float32) if is_weighted else None
    tables = [scaled_rows(generator, *shape, dtype=dtype) for shape in shapes]
    moments = [normal(generator, *s, dtype=torch.float32) ** 2 for s in moment_shapes(tables, rule)]
    widths = [shapes[table][1] for table in features]
    shape = (len(indices), widths[0]) if pooling == NONE else (batch, sum(widths))
    grad = scaled_rows(generator, *shape, dtype=torch.float32, scales=(1.0, 1e-3, 30.0))
    if is_strided:  # tables and moments must be contiguous
        grad, indices, offsets = map(with_gaps, (grad, indices, offsets))
        scales = None if scales is None else with_gaps(scales)
    request = (indices, offsets, scales)
    label = f"{RULES[rule]}, {dtype}, pooling {pooling}, tables {list(shapes)}"
    state = (tables, moments, torch.tensor(step), grad)
    args = (*state, features, *request, pooling, rule, *settings)
    # Stochastic rounding may miss by a whole unit, even one below the smallest normal value.
    stepping = Sample("update_rows_", args, label, atol=2.0**-24)
    return Sample("pool_rows", (tables, features, *request, pooling), label), stepping


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    mixed, alike = [(5, 83), (40, 16), (19, 7)], [(5, 20), (40, 20), (19, 20)]
    features = [1, 0, 1, 2]
    yield from pair(generator, mixed, features, 19, rule=2, is_weighted=True, is_strided=True)
    yield from pair(generator, mixed, features, rule=3, pooling=MEAN, dtype=torch.float16)
    other = partial(pair, generator, alike, [2, 0, 1], step=0, settings=_OTHER)
    yield from other(rule=0, pooling=NONE, dtype=torch.bfloat16)
    yield other(rule=1)[1]
    if quick:
        return
    for rule, (number, dtype) in itertools.product(range(len(RULES)), enumerate(FLOAT_TYPES)):
        pooling, settings = (rule + number) % 3, (_OTHER, _BOLD)[number % 2]
        shapes = alike if pooling == NONE else mixed
        options: dict[str, Any] = {
            "pooling": pooling,
            "rule": rule,
            "dtype": dtype,
            "settings": settings,
        }
        yield from pair(generator, shapes, features, step=(0, 9, 20000)[number], **options)
    for dtype in HALF_TYPES:  # long sums, both of a bag's rows and of a row's gradients
        yield from pair(generator, [(3, 7)], [0], longest=100, dtype=dtype, is_weighted=True)
    yield from pair(generator, [(30, 1024)], [0], 8, longest=20, rule=2, pooling=MEAN)  # threads
    yield from pair(generator, [(1, 1), (3, 70)], [0], rule=1)
    yield from pair(generator, alike, features, 0)
    yield from pair(generator, alike, features, longest=0, pooling=MEAN)
    for argument, value in ((2, -1), (2, 40), (3, 1000), (3, -7)):
        pooled, stepping = pair(generator, mixed, features, rule=3)
        pooled.args[argument][1] = value  # the two share their request
        yield from (pooled, stepping)
    pooled, stepping = pair(generator, mixed, features)
    pooled.args[2][1] += 2**32  # a good index, if it is narrowed to 32 bits
    yield from (pooled, stepping)
