"""The activations' public functions."""

import torch.nn.functional as F
from torch import Tensor

from opdeck.op_builder.checks import require
from opdeck.op_builder.selection.dispatch import has_kernel

from . import operators, reference


def bias_activation(
    x: Tensor, bias: Tensor | None = None, activation: str = "gelu", *, gated: bool = False
) -> Tensor:
    """`activation(x + bias)` in one pass: "identity", "relu", "gelu", "gelu_tanh" or "silu".

    With `gated`, the first half of the last dimension times the activation of the second, as in
    diffusers' GEGLU.
    """
    names = reference.KINDS
    require(
        activation in names, "activation must be one of ", ", ".join(names), ", not ", activation
    )
    kind = names.index(activation)
    if (
        x.is_cpu
        or _has_kernel("bias_activation", x)
        or (bias is not None and bias.dtype != x.dtype)
    ):
        return operators.bias_activation(x, bias, kind, gated)
    operators.bias_activation.check(x, bias, kind, gated)
    return reference.activated(x, bias, kind, gated).contiguous()


def gated_silu(x: Tensor) -> Tensor:
    """`silu(gate) * value`, where they are the two halves of the last dimension."""
    if x.is_cpu or _has_kernel("gated_silu", x):
        return operators.gated_silu(x)
    operators.gated_silu.check(x)
    return reference.silu_of_halves(x).contiguous()


def gelu(x: Tensor) -> Tensor:
    """`x` times the normal distribution function of `x`, to within 2e-7 and rounding."""
    if x.is_cpu or _has_kernel("gelu", x):
        return operators.gelu(x)
    operators.gelu.check(x)
    return F.gelu(x).contiguous()


def _has_kernel(operator: str, x: Tensor) -> bool:
    """Without one, torch's own functions serve: the reference's trip through fp32 costs calls."""
    return has_kernel(operators.ActivationBuilder, operator, x.device.type)
