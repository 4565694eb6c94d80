"""Fuses a residual sum with the norm that reads it."""

import torch

from opdeck.op_builder.selection.dispatch import has_kernel
from opdeck.ops.norm.operators import NormBuilder, add_norm, norm

from .dataflow import Dataflow
from .values import Value


def fuse_residual_norms(graph: Dataflow) -> None:
    for node in graph.calls(norm.overload):
        x, *settings = node.args
        add = graph.source(x, torch.ops.aten.add.Tensor, reshaped=True)
        if add is None or add.kwargs.get("alpha", 1) != 1:
            continue
        total = add.outputs[0]
        is_alike = all(isinstance(v, Value) and v.is_like(total) for v in add.args)
        if not (is_alike and total.is_contiguous and total.shape[-1:] == x.shape[-1:]):
            continue
        if has_kernel(NormBuilder, "add_norm", graph.device.type):
            normed = node.outputs[0].reshaped(total.shape)
            graph.fuse([add, node], add_norm.overload, [*add.args, *settings], normed, total)
