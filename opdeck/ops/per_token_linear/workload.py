"""The calls that are timed: a sequence in the layers of an encoder of BERT's width."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal
from opdeck.ops.activation.reference import KINDS
from opdeck.ops.linear.packings.layout import Layout
from opdeck.ops.linear.samples import random_weight

from .samples import sizes_of


def workload(generator: torch.Generator) -> Iterator[Sample]:
    layout, label = Layout(768, 768, 8, 64), "128 tokens fp32, 768x768 int8"
    x = normal(generator, 128, 768, dtype=torch.float32)
    weights = [random_weight(generator, layout, -127, 127) for _ in range(3)]
    yield Sample("per_token_linear", (x, weights[0], None, *sizes_of(layout)), label)
    sizes = [layout.out_features] * 3
    yield Sample(
        "per_token_linears", (x, weights, [], sizes, *sizes_of(layout)[1:]), f"{label} x 3"
    )
    args = (x, weights[0], None, KINDS.index("gelu"), weights[1], None, *sizes, layout.group_size)
    yield Sample("per_token_feed_forward", args, f"{label} twice")
