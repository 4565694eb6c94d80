"""Fake quantization to 8 bits in groups of 128, beside eager and compiled torch."""

import argparse
from collections.abc import Iterator

from torch import Tensor

from opdeck.bench import rowwise
from opdeck.bench.results import Case, Goal
from opdeck.ops import fake_quantize

_GROUP = 128


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    cases = []
    for label, x in rowwise.inputs(options):
        name = f"fake quantize {label}"
        cases.append(rowwise.against_torch(name, _ours, _torch, [x], options.seconds, "quantizer"))
        yield cases[-1]
    yield from rowwise.goals("fake quantize", cases, 2.0, 1.1)


def _ours(x: Tensor) -> Tensor:
    return fake_quantize(x, 8, _GROUP)


def _torch(x: Tensor) -> Tensor:
    groups = x.view(-1, _GROUP)
    step = (groups.abs().amax(-1, keepdim=True) / groups.new_full((), 127)).clamp(min=1e-30)
    return (groups / step).round_().clamp_(-127, 127).mul_(step).view(x.shape)
