"""Quantizing to small floats and back, beside eager and compiled torch."""

import argparse
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from opdeck.bench import rowwise
from opdeck.bench.results import Case, Goal
from opdeck.ops import dequantize_float, quantize_float

_GROUP = 128
_TYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    cases = []
    for label, x in rowwise.inputs(options):
        for format, dtype in list(_TYPES.items())[: 1 if options.quick else None]:
            pair = partial(_ours, format=format), partial(_torch, dtype=dtype)
            name = f"{format} {label}"
            cases.append(
                rowwise.against_torch(name, *pair, [x], options.seconds, "float_quantizer")
            )
            yield cases[-1]
    yield from rowwise.goals("small floats", cases, 1.0, 1.0)


def _ours(x: Tensor, format: str) -> Tensor:
    return dequantize_float(quantize_float(x, format, _GROUP))


def _torch(x: Tensor, dtype: torch.dtype) -> Tensor:
    groups = x.view(-1, _GROUP).float()
    step = groups.abs().amax(-1, keepdim=True) / groups.new_full((), torch.finfo(dtype).max)
    return ((groups / step).to(dtype).float() * step).to(x.dtype).view(x.shape)
