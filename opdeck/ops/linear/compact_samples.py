"""The inputs on which the kernels for compact tiles are checked."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import layouts, normal, scaled_rows, strided

from . import reference
from .packings.compact import to_compact
from .packings.layout import Codes, Layout
from .packings.schemes import SCHEMES, TABLES, UNIT_COLUMNS, Levels, Scales, Scheme

_SCALES = (1.0, 1e-3, 30.0)  # of the rows of x, whose products must fit in fp16
# The input's leading sizes, and the weight's rows, width, packing, bits and group size. Together
# they have each kind of levels and of scales, and each width of codes in both sizes of groups.
_QUICK = (
    ((19,), 37, 288, "offsets, multiples", 4, 32),
    ((1,), 67, 71, "signed, multiples", 6, 16),
    ((2, 3), 20, 96, "zero points, float16", 5, 64),
    ((2,), 20, 64, "fp4, powers", 4, 32),
)
_OTHERS = (
    ((1,), 37, 1089, "offsets, multiples", 5, 32),  # more blocks than a run holds
    ((13,), 37, 544, "signed, multiples", 6, 16),
    ((5,), 37, 288, "iq4, multiples", 4, 32),
    ((14,), 37, 40, "iq4, float16", 4, 16),
    ((3, 67), 37, 64, "signed, float16", 8, 32),  # more choices than a vector holds
    ((70,), 37, 160, "zero points, float32", 8, 128),
    ((3,), 37, 50, "signed, float32", 8, 16),
    ((2,), 37, 272, "offsets, multiples", 4, 16),
    ((4,), 275, 100, "offsets, float16", 6, 100),  # more tiles than a vector holds
    ((7,), 37, 320, "zero points, multiples", 5, 16),
    ((), 37, 1, "signed, powers", 4, 1),
    ((0,), 37, 32, "signed, float16", 4, 32),
)


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    for sample in _rounding_samples(generator, quick):
        yield sample
        # With an fp32 input the device operators do the same, so a few such calls are enough.
        x = sample.args[0]
        if x.dtype is not torch.float32 or x.shape[:1] in ((2,), (4,), (19,)):
            yield from on_device(sample)


def on_device(sample: Sample) -> Iterator[Sample]:
    """The same call of the corresponding `compact_device` operator, if there is one."""
    if sample.operator in ("compact_rows", "compact_transposed"):
        return
    call = replace(sample, operator=sample.operator.replace("_", "_device_"))
    if (x := sample.args[0]).dtype is not torch.float32 and x.numel():
        # Each weight is rounded to x's type, and so are its scale and offset. The errors add up as
        # random ones do, and a result gets five standard deviations of its own.
        atol = 2 * torch.finfo(x.dtype).eps * _norms_of_terms(sample)
        call = replace(call, oracle=getattr(reference, call.operator), atol=atol)
    yield call


def _norms_of_terms(sample: Sample) -> Tensor:
    """For each result of a product, the root of the sum of its terms' squares."""
    x, weight, choices, *format = sample.args

    def norms(tiles: Tensor, *format: int) -> Tensor:
        matrix = reference.compact_rows(tiles, torch.arange(format[0]), torch.float32, *format)
        return (x.float().square() @ matrix.square().T).sqrt()

    if sample.operator == "compact_linears":
        format[1] = [format[1]] * len(weight)
        return torch.cat(list(map(norms, weight, *format)), -1)
    if sample.operator == "compact_experts":
        every = torch.stack([norms(tiles, *format) for tiles in weight], 2)
        return every.take_along_dim(choices[..., None, None], 2)[:, :, 0]
    return norms(weight, *format)


def _rounding_samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    cases = _QUICK + (() if quick else _OTHERS)
    for number, (leading, rows, width, packing, *sizes) in enumerate(cases):
        dtype = FLOAT_TYPES[number % len(FLOAT_TYPES)]
        x = scaled_rows(generator, *leading, width, dtype=dtype, scales=_SCALES)
        layout, label = Layout(rows, width, *sizes), f"{list(x.shape)} {dtype}"
        calls = every_operator(generator, label, x, layout, SCHEMES[packing])
        yield from map(strided, calls) if leading in ((2, 3), (4,)) else calls
    if quick:
        return
    scheme = Scheme(Levels.SIGNED, Scales.FLOAT16)
    for label, x in layouts(generator, 40, torch.float32):
        yield from every_operator(generator, label, x, Layout(18, 40, 5, 32), scheme)
    for dtype in FLOAT_TYPES[1:]:  # terms of one sign, whose total soon dwarfs each of them
        x, scheme = normal(generator, 5, 256, dtype=dtype).abs(), SCHEMES["offsets, float16"]
        yield from every_operator(
            generator, f"long sums, {dtype}", x, Layout(19, 256, 4, 256), scheme
        )
    yield from _largest_sums()


def random_codes(generator: torch.Generator, layout: Layout, scheme: Scheme) -> Codes:
    """Exact in that scheme. The values are about a tenth, and many scales are negative."""
    rows, count = layout.out_features, 2**layout.bits

    def whole(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, (rows, *shape), generator=generator)

    values = whole(0, count, layout.in_features)
    if (table := TABLES.get(scheme.levels)) is not None:
        values, count = torch.tensor(table)[values], 2 * max(table)
    elif not scheme.has_offset:
        values -= count // 2
    sizes = torch.tensor([0.25 / count, 0.1])  # of the scales and the offsets
    units = None
    if scheme.scales is Scales.MULTIPLES:
        spans = -(-layout.in_features // UNIT_COLUMNS)
        units = (normal(generator, rows, spans, 2, dtype=torch.float32) * sizes / 64).half()
        span = torch.arange(layout.groups) * layout.group_size // UNIT_COLUMNS
        grid, units = (
            units[:, span].float() * whole(-128, 128, layout.groups, 2),
            units[..., : scheme.units],
        )
    elif scheme.scales is Scales.POWERS:
        grid = whole(-9, -5, layout.groups, 2).exp2()
    else:
        grid = normal(generator, rows, layout.groups, 2, dtype=torch.float32) * sizes
        grid = grid.half().float() if scheme.scales is Scales.FLOAT16 else grid
    scale, offset = grid.unbind(-1)
    if not scheme.has_offset:
        return Codes(values.to(torch.int8), scale, None, units)
    if scheme.levels is Levels.ZERO_POINTS:
        offset = -whole(0, count, layout.groups).float() * scale
    return Codes(values.to(torch.uint8), scale, offset, units)


def random_weight(generator: torch.Generator, layout: Layout, scheme: Scheme) -> Tensor:
    return to_compact(random_codes(generator, layout, scheme), layout, scheme)


def every_operator(
    generator: torch.Generator, label: str, x: Tensor, layout: Layout, scheme: Scheme
) -> Iterator[Sample]:
    label, format = f"{label}, {layout}, {scheme.packing}", (*layout, *map(int, scheme))
    rows, width = layout[:2]
    stack = torch.stack([random_weight(generator, layout, scheme) for _ in range(3)])
    weight, bias = stack[0], normal(generator, rows, dtype=x.dtype)
    added = None if x.dtype is torch.float16 else bias
    yield Sample("compact_linear", (x, weight, added, *format), label)

    other, in_scheme = Layout(5, width, 8, min(width, 32)), Scheme(Levels.SIGNED, Scales.FLOAT16)
    weights = [weight, stack[1], random_weight(generator, other, in_scheme)]
    biases = [bias, bias.flip(0), normal(generator, 5, dtype=x.dtype)] if scheme.has_offset else []
    sizes, _, *formats = map(list, zip(format, format, (*other, *map(int, in_scheme)), strict=True))
    yield Sample("compact_linears", (x, weights, biases, sizes, width, *formats), label)

    grad = scaled_rows(generator, *x.shape[:-1], rows, dtype=x.dtype, scales=_SCALES)
    yield Sample("compact_transposed", (grad, weight, *format), label)
    tokens = x.reshape(-1, max(x.shape[-2], 1) if x.dim() > 2 else 1, width)
    choices = torch.randint(3, (len(tokens), max(2, tokens.shape[1])), generator=generator)
    yield Sample("compact_experts", (tokens, stack, choices, *format), label)
    indices = torch.randint(rows, x.shape[:-1], generator=generator)
    indices.view(-1)[-1:] = rows - 1  # a row of the last tile
    yield Sample("compact_rows", (weight, indices, x.dtype, *format), label, exact=True)


def _largest_sums() -> Iterator[Sample]:
    """Every product is as large as can be, and of one sign."""
    x, scheme = torch.tensor([[1.0], [-1.0], [0.0], [torch.nan]]), SCHEMES["signed, float32"]
    for bits, group_size in ((4, 32), (5, 32), (6, 16), (8, 32)):
        layout = Layout(2, 64, bits, group_size)
        ends = torch.tensor([[-(2 ** (bits - 1))], [2 ** (bits - 1) - 1]], dtype=torch.int8)
        codes = Codes(ends.repeat(1, 64), torch.ones(2, layout.groups), None)
        weight = to_compact(codes, layout, scheme)
        args = (x.repeat(1, 64), weight, None, *layout, *map(int, scheme))
        yield Sample("compact_linear", args, f"the ends of {bits} bits")
