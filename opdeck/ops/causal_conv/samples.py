"""The inputs on which every kernel of the causal convolution is checked."""

from collections.abc import Iterator
from functools import partial

import torch

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import layouts, normal, scaled_rows, strided


def call(
    generator: torch.Generator,
    shape: tuple[int, int, int],
    taps: int,
    kept: int,
    dtype: torch.dtype,
    *,
    is_plain: bool = False,
) -> Sample:
    """`kept` is the state's length. A plain call has no bias and no activation."""
    batch, _, channels = shape
    random = partial(normal, generator, dtype=dtype)
    x = scaled_rows(generator, *shape, dtype=dtype, scales=(1.0, 1e-3, 8.0))
    bias = None if is_plain else random(channels)
    args = (x, random(channels, taps), bias, not is_plain, random(batch, channels, kept))
    return Sample("causal_conv_", args, f"{list(shape)}, {taps} taps, {kept} kept, {dtype}")


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    for dtype in FLOAT_TYPES:
        yield call(generator, (2, 1, 83), 4, 4, dtype)
        prompt = call(generator, (3, 19, 83), 3, 3, dtype, is_plain=dtype is torch.bfloat16)
        yield strided(prompt) if dtype is torch.float16 else prompt
    if quick:
        return
    yield call(generator, (2, 70, 300), 4, 3, torch.float32, is_plain=True)
    yield call(generator, (1, 2, 19), 16, 83, torch.float32)
    yield call(generator, (1, 3, 5), 1, 0, torch.float16)
    for shape in ((0, 2, 3), (2, 0, 3), (2, 3, 0)):
        yield call(generator, shape, 2, 2, torch.float32)
    _, *others = call(generator, (2, 3, 24), 4, 4, torch.bfloat16).args
    for label, x in layouts(generator, 24, torch.bfloat16):
        yield Sample("causal_conv_", (x, *others), label)
    with_nan = call(generator, (1, 6, 2), 2, 2, torch.float32)
    with_nan.args[0][0, 1, 0] = torch.nan
    yield with_nan
