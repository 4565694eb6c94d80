"""The norms on DTensors: rows stay where they are."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import Partial, Replicate

from opdeck.op_builder.sharding import leading_shards, row_wise, sharding_rule

from ._builder import BIAS_GRAD, INPUT_GRAD, WEIGHT_GRAD

_ops = torch.ops.opdeck

row_wise(_ops.norm.default, "x")
row_wise(_ops.norm_forward.default, "x")
row_wise(_ops.add_norm.default, "x", "residual")
row_wise(_ops.add_norm_forward.default, "x", "residual")


@sharding_rule(_ops.norm_backward.default)
def _backward(args: Any) -> Iterator[Any]:
    for rows in leading_shards(args.x):
        grads = {INPUT_GRAD: rows, WEIGHT_GRAD: Partial(), BIAS_GRAD: Partial()}
        outputs = [grad if args.wanted & bit else Replicate() for bit, grad in grads.items()]
        yield dict.fromkeys(("grad", "grad_sum", "x", "mean", "rstd"), rows), outputs
