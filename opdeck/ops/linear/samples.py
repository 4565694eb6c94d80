"""The inputs on which every linear kernel is checked."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES, HALF_TYPES, tensors_in
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import layouts, normal, scaled_rows, strided

from . import compact_samples, reference
from .packings import planes as _planes
from .packings.layout import Codes, Layout, from_tiles, to_tiles

_SCALES = (1.0, 1e-3, 30.0)  # of the rows of x, whose products must fit in fp16


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    for sample in _on_tiles(generator, quick):
        yield sample
        yield from on_planes(sample)
    x = normal(generator, 3, 70, dtype=torch.float32)
    for sample in _every_operator(generator, "wide", x, Layout(20, 70, 4, 64), torch.float32):
        yield from map(strided, (sample, *on_planes(sample)))
    yield from compact_samples.samples(generator, quick)


def on_planes(sample: Sample) -> Iterator[Sample]:
    """The same call of the corresponding operator on planes, if they can hold the weight."""
    args, layout = sample.args, Layout(*sample.args[-4:])
    if sample.operator == "transposed_linear" or not _planes.takes(layout):
        return

    def planes(weights: Iterable[Tensor], sizes: Sequence[int]) -> list[list[Tensor]]:
        layouts = (layout._replace(out_features=size) for size in sizes)
        pairs = zip(weights, layouts, strict=True)
        parts = (_planes.to_planes(from_tiles(*pair), pair[1]) for pair in pairs)
        return [list(each) for each in zip(*parts, strict=True)]

    if sample.operator == "weight_rows":
        (weight,), (grid,) = planes(args[:1], layout[:1])
        yield replace(sample, operator="planar_rows", args=(weight, grid, *args[1:]))
        return
    x, weight, *rest = args
    if sample.operator == "quantized_linears":
        name, parts = "planar_linears", planes(weight, args[-4])
    elif sample.operator == "expert_linear":
        stacks: Any = map(torch.stack, planes(weight, layout[:1] * len(weight)))
        name, parts = "planar_experts", stacks
    else:
        name, parts = "planar_linear", [each[0] for each in planes([weight], layout[:1])]  # type: ignore[misc]
    planar = replace(sample, operator=name, args=(x, *parts, *rest))
    if x.dtype is not torch.float32 and x.numel():
        # Each weight is rounded to x's type, and its scale may be too. The errors add up as random
        # ones do. A result gets five standard deviations of its own, up to a limit for the call.
        largest = float(tensors_in(planar.args[2])[0].abs().max()) * 2**layout.bits
        limit = largest * float(x.float().norm(dim=-1).max()) / 4
        atol = torch.finfo(x.dtype).eps * (2 * _norms_of_terms(sample)).clamp(max=limit)
        planar = replace(planar, oracle=getattr(reference, name), atol=atol)
    yield planar


def _norms_of_terms(sample: Sample) -> Tensor:
    """For each result of a product on tiles, the root of the sum of its terms' squares."""
    x, weight, *_, out_features = sample.args[:-3]

    def norms(tiles: Tensor, size: int) -> Tensor:
        rows = torch.arange(size)
        matrix = reference.weight_rows(tiles, rows, torch.float32, size, *sample.args[-3:])
        return (x.float().square() @ matrix.square().T).sqrt()

    if sample.operator == "quantized_linears":
        return torch.cat([norms(*pair) for pair in zip(weight, out_features, strict=True)], -1)
    if sample.operator == "expert_linear":  # whichever expert is chosen
        return torch.stack([norms(tiles, out_features) for tiles in weight]).amax(0)
    return norms(weight, out_features)


def _on_tiles(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    fp32, bf16, fp16 = FLOAT_TYPES
    cases = [
        ((19,), 37, 135, 8, 135, fp32),
        ((3, 5), 67, 71, 4, 32, bf16),
        ((1,), 20, 64, 8, 32, fp16),
    ]
    if not quick:
        cases += [
            ((rows,), 50, 160, bits, group_size, fp32)
            for rows in (1, 2, 5)
            for bits, group_size in ((8, 160), (4, 64))
        ]
        cases += [
            ((), 1, 1, 8, 1, fp32),
            ((3,), 16, 100, 4, 48, fp16),
            ((3,), 33, 20, 8, 7, bf16),
            ((0,), 16, 32, 4, 32, fp32),
            ((70,), 130, 300, 8, 300, fp32),
            ((19, 3), 5, 9, 4, 9, bf16),
            ((3, 67), 5, 9, 8, 9, fp32),  # more choices than a vector holds
            ((1,), 5, 1089, 8, 32, fp32),  # more groups and runs than a block holds
        ]
    for leading, out_features, in_features, bits, group_size, dtype in cases:
        x = scaled_rows(generator, *leading, in_features, dtype=dtype, scales=_SCALES)
        layout = Layout(out_features, in_features, bits, group_size)
        yield from _every_operator(generator, f"{list(x.shape)} {dtype}", x, layout)
    if quick:
        return
    for dtype in HALF_TYPES:  # terms of one sign, whose total soon dwarfs each of them
        x = normal(generator, 5, 256, dtype=dtype).abs()
        yield from _every_operator(generator, f"long sums, {dtype}", x, Layout(19, 256, 4, 256))
    for label, x in layouts(generator, 40, fp32):
        yield from _every_operator(generator, label, x, Layout(18, 40, 8, 40))
    for bits, code in ((8, 127), (8, -127), (8, -128), (4, 15)):
        layout = Layout(16, 64, bits, 64)
        x = torch.tensor([[1.0], [-1.0], [0.0], [torch.nan]], dtype=fp32).repeat(1, 64)
        weight = random_weight(generator, layout, code, code)
        yield Sample("quantized_linear", (x, weight, None, *layout), f"every code {code}")


def random_weight(
    generator: torch.Generator,
    layout: Layout,
    low: int,
    high: int,
    grid_type: torch.dtype = torch.bfloat16,
) -> Tensor:
    codes = torch.randint(low, high + 1, layout[:2], generator=generator, dtype=torch.int8)
    header = normal(generator, layout.out_features, layout.groups, 2, dtype=torch.float32) / 100
    grid = (header[..., 0], None) if layout.bits == 8 else header.to(grid_type).unbind(-1)
    return to_tiles(Codes(codes, *grid), layout)


def _every_operator(
    generator: torch.Generator,
    label: str,
    x: Tensor,
    layout: Layout,
    grid: torch.dtype = torch.bfloat16,
) -> Iterator[Sample]:
    label = f"{label}, {layout}"
    codes = (-127, 127) if layout.bits == 8 else (0, 15)
    sizes = [layout.out_features, 5, 3]
    weights = [
        random_weight(generator, layout._replace(out_features=n), *codes, grid) for n in sizes
    ]
    biases = [normal(generator, n, dtype=x.dtype) for n in sizes]
    bias = None if x.dtype is torch.float16 else biases[0]
    yield Sample("quantized_linear", (x, weights[0], bias, *layout), label)
    used = biases if layout.bits == 4 else []
    yield Sample("quantized_linears", (x, weights, used, sizes, *layout[1:]), label)
    grad = scaled_rows(generator, *x.shape[:-1], sizes[0], dtype=x.dtype, scales=_SCALES)
    yield Sample("transposed_linear", (grad, weights[0], *layout), label)
    stack = torch.stack([random_weight(generator, layout, *codes, grid) for _ in range(3)])
    rows = x.reshape(-1, max(x.shape[-2], 1) if x.dim() > 2 else 1, x.shape[-1])
    choices = torch.randint(3, (len(rows), max(2, rows.shape[1])), generator=generator)
    yield Sample("expert_linear", (rows, stack, choices, *layout), label)
    indices = torch.randint(layout.out_features, x.shape[:-1], generator=generator)
    indices.view(-1)[-1:] = layout.out_features - 1  # a row of the last tile
    yield Sample("weight_rows", (weights[0], indices, x.dtype, *layout), label, exact=True)
