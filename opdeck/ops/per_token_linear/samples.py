"""The inputs on which every per-token kernel is checked."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import layouts, normal, scaled_rows, strided
from opdeck.ops.activation.reference import KINDS, bias_activation
from opdeck.ops.linear.packings.layout import Codes, Layout, to_tiles
from opdeck.ops.linear.reference import weight_rows
from opdeck.ops.linear.samples import random_weight

from . import reference

_SCALES = (1.0, 1e-3, 3.0)  # of the rows of x, whose products must fit in fp16


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    yield from _on_one_product(generator, quick)
    fp32, bf16, fp16 = FLOAT_TYPES
    yield feed_forward(generator, (19,), (67, 192, 64), "gelu", fp32)
    yield feed_forward(generator, (3, 5), (37, 160, 96), "relu", bf16)
    yield feed_forward(generator, (1,), (20, 96, 64), "identity", fp16)
    if not quick:
        for kind in KINDS:
            yield strided(feed_forward(generator, (2, 3), (18, 128, 64), kind, fp32))
        for rows in (0, 401):
            yield feed_forward(generator, (rows,), (5, 64, 64), "relu", fp32)


def feed_forward(
    generator: torch.Generator,
    leading: tuple[int, ...],
    sizes: tuple[int, int, int],
    activation: str,
    dtype: torch.dtype,
) -> Sample:
    """Its first product is exact, since the least error could change a code of the second's."""
    out_features, hidden_features, in_features = sizes
    group_size = math.gcd(hidden_features, in_features)
    first = Layout(hidden_features, in_features, 8, group_size)
    second = Layout(out_features, hidden_features, 8, group_size)

    def integers(limit: int, *shape: int) -> Tensor:
        return torch.randint(-limit, limit + 1, shape, generator=generator)

    x = (integers(1, *leading, in_features) * 2.0 ** integers(1, *leading, 1)).to(dtype)
    x[..., 16:32] = x[..., :16] = x.abs().amax(-1, keepdim=True)  # so the step is a power of two
    x[..., 32:64] = -x[..., :1]
    scales = 2.0 ** (integers(1, hidden_features, first.groups) - 9)
    up = to_tiles(Codes(integers(127, *first[:2]).to(torch.int8), scales.float(), None), first)
    up_bias = None if dtype is torch.float16 else (integers(8, hidden_features) / 8).to(dtype)
    down = random_weight(generator, second, -128, 127)
    down_bias = None if dtype is torch.bfloat16 else normal(generator, out_features, dtype=dtype)
    kind, atol = KINDS.index(activation), torch.zeros((), dtype=torch.float32)
    if activation not in ("identity", "relu"):  # these are not exact: two codes may be one off
        hidden = reference.per_token_linear(x, up, up_bias, *sizes_of(first))
        steps = reference.step_of(bias_activation(hidden, None, kind, False).float())
        atol = (
            2 * steps * weight_rows(down, torch.arange(out_features), dtype, *second).abs().amax(1)
        )
    args = (x, up, up_bias, kind, down, down_bias, *sizes, group_size)
    label = f"{list(x.shape)} {dtype}, {activation}, {sizes}"
    return Sample(
        "per_token_feed_forward", args, label, reference.per_token_feed_forward, atol=atol
    )


def _on_one_product(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    fp32, bf16, fp16 = FLOAT_TYPES
    cases = [((19,), 67, 384, 64, fp32), ((3, 5), 37, 96, 32, bf16), ((1,), 20, 192, 96, fp16)]
    if not quick:
        cases += [((rows,), 50, 128, 128, fp32) for rows in (0, 2, 3, 6)]
        cases += [((), 1, 32, 32, fp32), ((401,), 9, 64, 64, fp32), ((7,), 3, 1568, 32, fp32)]
    for leading, out_features, in_features, group_size, dtype in cases:
        x = scaled_rows(generator, *leading, in_features, dtype=dtype, scales=_SCALES)
        x[..., 5::61] *= 12  # as some channels of a model are
        layout = Layout(out_features, in_features, 8, group_size)
        yield from products(generator, f"{list(x.shape)} {dtype}", x, layout)
    for code in (-128,) if quick else (-128, 127):
        layout = Layout(16, 256, 8, 64)
        args = (unusual_rows(generator, 256), random_weight(generator, layout, code, code), None)
        yield Sample(
            "per_token_linear", (*args, *sizes_of(layout)), f"unusual rows, every code {code}"
        )
    x = unusual_rows(generator, 256)
    yield from products(generator, "unusual rows", x, Layout(19, x.shape[1], 8, 64))
    if quick:
        return
    layout = Layout(3, 4224, 8, 64)  # more blocks with outliers than a kernel lists at once
    args = (unusual_rows(generator, 4224), random_weight(generator, layout, -128, 127), None)
    yield Sample("per_token_linear", (*args, *sizes_of(layout)), "long unusual rows")
    for label, x in layouts(generator, 64, fp32):
        yield from products(generator, label, x, Layout(18, 64, 8, 64))
    yield from map(strided, products(generator, "gaps", x, Layout(18, 64, 8, 32)))


def sizes_of(layout: Layout) -> tuple[int, int, int]:
    """A product's last arguments."""
    return layout.out_features, layout.in_features, layout.group_size


def unusual_rows(generator: torch.Generator, width: int) -> Tensor:
    x = normal(generator, 11, width, dtype=torch.float32)
    x[0], x[1], x[2] = 0, 1, -1  # the last two give the largest possible 16-bit sums
    x[3] = x[3].abs()
    x[4, 7] = 1e9
    x[5, torch.arange(width) % 16 < 10] *= 1e3  # most values are outliers
    x[6] *= x[6] > 2.5  # and here all that are not zero
    x[7] *= 1e30
    x[8] *= 1e-30
    x[9, -1], x[10, 40] = torch.nan, -torch.inf
    return x


def products(generator: torch.Generator, label: str, x: Tensor, layout: Layout) -> Iterator[Sample]:
    label, sizes = f"{label}, {layout}", [layout.out_features, 5, 33]
    weights = [random_weight(generator, layout._replace(out_features=n), -128, 127) for n in sizes]
    biases = [normal(generator, n, dtype=x.dtype) for n in sizes]
    bias = None if x.dtype is torch.float16 else biases[0]
    yield Sample("per_token_linear", (x, weights[0], bias, *sizes_of(layout)), label)
    used = [] if x.dtype is torch.bfloat16 else biases
    yield Sample("per_token_linears", (x, weights, used, sizes, *sizes_of(layout)[1:]), label)
