"""The activations' public functions."""

from torch import Tensor

from opdeck.op_builder.checks import require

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
    return operators.bias_activation(x, bias, names.index(activation), gated)


def gated_silu(x: Tensor) -> Tensor:
    """`silu(gate) * value`, where they are the two halves of the last dimension."""
    return operators.gated_silu(x)


def gelu(x: Tensor) -> Tensor:
    """`x` times the normal distribution function of `x`, to within 2e-7 and rounding."""
    return operators.gelu(x)
