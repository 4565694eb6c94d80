"""The inputs on which every kernel of the selective scan is checked."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import layouts, normal, scaled_rows, strided


class Sizes(NamedTuple):
    """With one channel for each head it is Mamba's scan, and otherwise Mamba-2's."""

    batch: int
    tokens: int
    heads: int
    head_channels: int
    groups: int
    size: int


def call(
    generator: torch.Generator,
    sizes: Sizes,
    dtype: torch.dtype,
    limits: tuple[float, float] = (0.0, math.inf),
    *,
    is_plain: bool = False,
) -> Sample:
    """A plain call has no optional tensor and no softplus, and its state is in `dtype` too."""
    batch, tokens, heads, head_channels, groups, size = sizes
    random, channels = partial(normal, generator, dtype=dtype), heads * head_channels
    x = scaled_rows(generator, batch, tokens, channels, dtype=dtype, scales=(1.0, 1e-3, 8.0))
    dt = random(batch, tokens, heads)
    A = -random(*((heads, size) if head_channels == 1 else (heads,))).float().exp()
    B, C = random(2, batch, tokens, groups, size)
    state = random(batch, channels, size)
    args: tuple[object, ...]
    if is_plain:
        args = (x, dt.abs() / 4 - 0.05, A, B, C, None, None, None, False, *limits, state)
    else:
        options = (random(heads), random(*x.shape), random(heads) - 1, True)
        args = (x, dt * 3, A, B, C, *options, *limits, state.float())
    return Sample("selective_scan_", args, f"{sizes}, {dtype}")


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    for dtype in FLOAT_TYPES:
        yield call(generator, Sizes(2, 1, 2, 19, 1, 83), dtype)
    yield call(generator, Sizes(1, 7, 6, 19, 3, 19), torch.float32, (0.02, 1.5))
    yield strided(call(generator, Sizes(3, 3, 83, 1, 1, 19), torch.float16))
    unlimited = (-math.inf, math.inf)
    yield call(generator, Sizes(1, 5, 3, 4, 1, 16), torch.bfloat16, unlimited, is_plain=True)
    if quick:
        return
    yield call(generator, Sizes(1, 67, 2, 3, 1, 5), torch.float32)
    yield call(generator, Sizes(1, 2, 38, 1, 19, 83), torch.float32, is_plain=True)
    yield call(generator, Sizes(2, 5, 2, 32, 2, 128), torch.float32)
    for empty in (Sizes(0, 2, 2, 2, 1, 3), Sizes(2, 0, 2, 2, 1, 3), Sizes(2, 2, 2, 2, 1, 0)):
        yield call(generator, empty, torch.float32)
    usual = call(generator, Sizes(2, 3, 2, 4, 1, 4), torch.bfloat16)
    for label, x in layouts(generator, 8, torch.bfloat16):
        yield replace(usual, args=(x, *usual.args[1:]), label=label)
    with_nan = call(generator, Sizes(1, 3, 2, 2, 1, 3), torch.float32)
    with_nan.args[1][0, 1, 0] = torch.nan
    yield with_nan
