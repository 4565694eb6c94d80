"""The calls that are timed: a recommendation model's lookups, and its update."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from opdeck.op_builder import Sample

from .reference import RULES
from .samples import pair


def workload(generator: torch.Generator) -> Iterator[Sample]:
    rule = RULES.index("rowwise_adagrad")
    for sample in pair(generator, [(10_000, 64)] * 2, [0, 1], 128, longest=40, rule=rule):
        yield replace(sample, label="256 bags of 20 rows of 64, fp32")
