"""The activations of feed-forward layers."""

from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import Output, check_floats, check_rows, check_shape, require
from opdeck.op_builder.sharding import along_rows

from . import reference

__all__ = ["ActivationBuilder", "bias_activation", "gated_silu", "gelu"]


def _halved(x: Tensor) -> Output:
    check_rows(x, "x")
    require(x.shape[-1] % 2 == 0, "x must end in an even size, not ", x.shape)
    return Output((*x.shape[:-1], x.shape[-1] // 2), x.dtype)


def _alike(x: Tensor) -> Output:
    check_rows(x, "x")
    return Output(x.shape, x.dtype)


def _activated(x: Tensor, bias: Tensor | None, kind: int, gated: bool) -> Output:
    check_rows(x, "x")
    check_floats(bias, "bias")
    check_shape(bias, x.shape[-1:], "bias")
    require(0 <= kind < len(reference.KINDS), "there is no activation number ", kind)
    return _halved(x) if gated else _alike(x)


_bias_activation = Operator(
    "bias_activation(Tensor x, Tensor? bias, int kind, bool gated) -> Tensor",
    outputs=_activated,
    reference=reference.bias_activation,
)
_gelu = Operator(
    "gelu(Tensor x) -> Tensor",
    outputs=_alike,
    reference=reference.gelu,
    sharding=along_rows("x"),
    host_only=True,
    replayable=True,
)
_gated_silu = Operator(
    "gated_silu(Tensor x) -> Tensor",
    outputs=_halved,
    reference=reference.gated_silu,
    sharding=along_rows("x"),
    replayable=True,
)


class ActivationBuilder(OpBuilder):
    NAME = "activation"
    sources = ("cpu/kernel.cpp",)
    operators = (_bias_activation, _gated_silu, _gelu)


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
    return _bias_activation(x, bias, names.index(activation), gated)


def gated_silu(x: Tensor) -> Tensor:
    """`silu(gate) * value`, where they are the two halves of the last dimension."""
    return _gated_silu(x)


def gelu(x: Tensor) -> Tensor:
    """`x` times the normal distribution function of `x`, to within 2e-7 and rounding."""
    return _gelu(x)
