"""Fuses an encoder's feed-forward block, whose hidden values then stay in the CPU's cache."""

from opdeck.op_builder.selection.dispatch import has_kernel
from opdeck.ops.activation.operators import ActivationBuilder, bias_activation
from opdeck.ops.per_token_linear.operators import (
    PerTokenLinearBuilder,
    per_token_feed_forward,
    per_token_linear,
)

from .dataflow import Dataflow


def fuse_feed_forward(graph: Dataflow) -> None:
    for down in graph.calls(per_token_linear.overload):
        activation = graph.source(down.args[0], bias_activation.overload)
        up = activation and graph.source(activation.args[0], per_token_linear.overload)
        if not (activation and up):
            continue
        x, up_weight, up_bias, hidden_features, in_features, group_size = up.args
        _, down_weight, down_bias, out_features, _, down_group_size = down.args
        _, bias, kind, is_gated = activation.args
        if bias or is_gated or group_size != down_group_size:
            continue
        if _have_kernels(graph.device.type):
            args = [x, up_weight, up_bias, kind, down_weight, down_bias]
            args += out_features, hidden_features, in_features, group_size
            graph.fuse([up, activation, down], per_token_feed_forward.overload, args, *down.outputs)


def _have_kernels(device_type: str) -> bool:
    """The reference implementations would give other bits."""
    products = (per_token_linear.name, per_token_feed_forward.name)
    has_products = all(has_kernel(PerTokenLinearBuilder, name, device_type) for name in products)
    return has_products and has_kernel(ActivationBuilder, bias_activation.name, device_type)
