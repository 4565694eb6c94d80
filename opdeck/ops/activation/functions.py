"""The activations' public functions."""

import torch.nn.functional as F
from torch import Tensor

from opdeck.op_builder.checks import require
from opdeck.op_builder.selection.dispatch import has_kernel

from . import operators, reference


def bias_activation(
    x: Tensor, bias: Tensor | None = None, activation: str = "gelu", *, gated: bool = False
) -> Tensor:
    """`activation(x + bias)`, in one pass.

    Args:
        x: A float tensor with at least one dimension.
        bias: A vector as long as the last dimension of `x`.
        activation: "identity", "relu", "gelu", "gelu_tanh" or "silu".
        gated: Return the first half of the last dimension times the activation of the second
            half, as diffusers' GEGLU does.
    """
    choices = ", ".join(reference.KINDS)
    is_known = activation in reference.KINDS
    require(is_known, "activation must be one of ", choices, ", not ", activation)
    kind = reference.KINDS.index(activation)
    if (
        x.is_cpu
        or _has_kernel("bias_activation", x)
        or (bias is not None and bias.dtype != x.dtype)
    ):
        return operators.bias_activation(x, bias, kind, gated)
    operators.bias_activation.check(x, bias, kind, gated)
    return reference.activated(x, bias, kind, gated).contiguous()


def gated_silu(x: Tensor) -> Tensor:
    """SwiGLU: `silu(gate) * value`, where `gate, value = x.chunk(2, -1)`."""
    if x.is_cpu or _has_kernel("gated_silu", x):
        return operators.gated_silu(x)
    operators.gated_silu.check(x)
    return reference.silu_of_halves(x).contiguous()


def gelu(x: Tensor) -> Tensor:
    """The exact (erf) GELU, to within 2e-7 and rounding. `x` needs at least one dimension."""
    if x.is_cpu or _has_kernel("gelu", x):
        return operators.gelu(x)
    operators.gelu.check(x)
    return F.gelu(x).contiguous()


def _has_kernel(operator: str, x: Tensor) -> bool:
    """Without one, torch's functions are used, since the reference's casts to fp32 add launches."""
    return has_kernel(operators.ActivationBuilder, operator, x.device.type)
