"""The activations of feed-forward layers."""

from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import Output, check_rows, require
from opdeck.op_builder.sharding import along_rows

from . import reference

__all__ = ["ActivationBuilder", "gated_silu", "gelu"]


def _halved(x: Tensor) -> Output:
    check_rows(x, "x")
    require(x.shape[-1] % 2 == 0, "x must end in an even size, not ", x.shape)
    return Output((*x.shape[:-1], x.shape[-1] // 2), x.dtype)


def _alike(x: Tensor) -> Output:
    check_rows(x, "x")
    return Output(x.shape, x.dtype)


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
    sources = ("kernel.cpp",)
    operators = (_gated_silu, _gelu)


def gated_silu(x: Tensor) -> Tensor:
    """`silu(gate) * value`, where they are the two halves of the last dimension."""
    return _gated_silu(x)


def gelu(x: Tensor) -> Tensor:
    """`x` times the normal distribution function of `x`, to within 2e-7 and rounding."""
    return _gelu(x)
