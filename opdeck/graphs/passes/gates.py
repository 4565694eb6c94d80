"""Fuses an activation with the product that it gates.

Only opdeck's own activations are fused, since no kernel could give the bits of torch's.
"""

import torch

from opdeck.op_builder.selection.dispatch import has_kernel
from opdeck.ops.activation.operators import ActivationBuilder, bias_activation, gated_activation

from .dataflow import Dataflow
from .values import Value


def fuse_gates(graph: Dataflow) -> None:
    for product in graph.calls(torch.ops.aten.mul.Tensor):
        (result,) = product.outputs
        for activated, factor in (product.args, reversed(product.args)):
            activation = graph.source(activated, bias_activation.overload)
            if activation is None or not isinstance(factor, Value) or not result.is_contiguous:
                continue
            gate, bias, kind, is_gated = activation.args
            is_alike = gate.is_like(result) and factor.is_like(result)
            if bias or is_gated or not is_alike:
                continue
            if has_kernel(ActivationBuilder, gated_activation.name, graph.device.type):
                parts = [activation, product]
                graph.fuse(parts, gated_activation.overload, [gate, factor, kind], result)
            break
