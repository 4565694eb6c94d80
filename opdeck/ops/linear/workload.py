"""The calls that are timed: a decoding step of four sequences, on int4 weights."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal

from . import compact_samples
from .packings.layout import Layout
from .packings.schemes import Levels, Scales, Scheme
from .samples import on_planes, random_weight


def workload(generator: torch.Generator) -> Iterator[Sample]:
    for sample in _on_tiles(generator):
        yield sample
        yield from on_planes(sample)
    for sample in _on_compact(generator):
        yield sample
        yield from compact_samples.on_device(sample)


def _on_tiles(generator: torch.Generator) -> Iterator[Sample]:
    layout, label = Layout(1024, 1024, 4, 32), "4 tokens bf16, 1024x1024 int4"
    x = normal(generator, 4, 1024, dtype=torch.bfloat16)
    weights = [random_weight(generator, layout, 0, 15) for _ in range(3)]
    yield Sample("quantized_linear", (x, weights[0], None, *layout), label)
    yield Sample("transposed_linear", (x, weights[0], *layout), label)
    sizes = [layout.out_features] * 3
    yield Sample("quantized_linears", (x, weights, [], sizes, *layout[1:]), f"{label} x 3")
    choices = torch.tensor([[0, 1], [2, 0], [1, 2], [0, 2]])
    args = (x[:, None], torch.stack(weights), choices, *layout)
    yield Sample("expert_linear", args, f"{label}, 2 of 3")
    indices = torch.randint(layout.out_features, (4,), generator=generator)
    yield Sample("weight_rows", (weights[0], indices, x.dtype, *layout), label, exact=True)


def _on_compact(generator: torch.Generator) -> Iterator[Sample]:
    layout, scheme = Layout(1024, 1024, 4, 32), Scheme(Levels.OFFSETS, Scales.MULTIPLES)
    label, format = "4 tokens bf16, 1024x1024 Q4_K", (*layout, *map(int, scheme))
    x = normal(generator, 4, 1024, dtype=torch.bfloat16)
    weights = [compact_samples.random_weight(generator, layout, scheme) for _ in range(3)]
    yield Sample("compact_linear", (x, weights[0], None, *format), label)
    yield Sample("compact_transposed", (x, weights[0], *format), label)
    sizes, _, *formats = ([each] * 3 for each in format)
    args = (x, weights, [], sizes, layout.in_features, *formats)
    yield Sample("compact_linears", args, f"{label} x 3")
    choices = torch.tensor([[0, 1], [2, 0], [1, 2], [0, 2]])
    routed = (x[:, None], torch.stack(weights), choices, *format)
    yield Sample("compact_experts", routed, f"{label}, 2 of 3")
    indices = torch.randint(layout.out_features, (4,), generator=generator)
    yield Sample("compact_rows", (weights[0], indices, x.dtype, *format), label, exact=True)
