"""The calls that are timed: a language model's RMS norm, forward and backward."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal

from . import reference
from .samples import add_then_norm


def workload(generator: torch.Generator) -> Iterator[Sample]:
    label = "rms, 256x4096 bf16"
    x, residual, grad = normal(generator, 3, 256, 4096, dtype=torch.bfloat16)
    weight = normal(generator, 4096, dtype=x.dtype)
    rest = (weight, None, 1e-6, True)
    yield Sample("norm", (x, *rest), label)
    yield Sample("add_norm", (x, residual, *rest), label, oracle=lambda *a: add_then_norm(*a)[:2])
    yield Sample("gated_norm", (x, residual, weight, 1e-6, 128, False, False), label)
    yield Sample("norm_forward", (x, *rest), label)
    yield Sample("add_norm_forward", (x, residual, *rest), label, oracle=add_then_norm)
    _, mean, rstd = reference.norm_forward(x, *rest)
    wanted = reference.INPUT_GRAD | reference.WEIGHT_GRAD
    yield Sample("norm_backward", (grad, None, x, mean, rstd, weight, wanted, True), label)
