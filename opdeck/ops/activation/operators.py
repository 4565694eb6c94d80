"""The activations' operators and their checks."""

from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import (
    Output,
    check_dtype,
    check_floats,
    check_rows,
    check_shape,
    require,
)
from opdeck.op_builder.sharding import along_rows

from . import reference


def _halved(x: Tensor) -> Output:
    check_rows(x, "x")
    require(x.shape[-1] % 2 == 0, "x must end in an even size, not ", x.shape)
    return Output((*x.shape[:-1], x.shape[-1] // 2), x.dtype)


def _like_x(x: Tensor) -> Output:
    check_rows(x, "x")
    return Output(x.shape, x.dtype)


def _activated(x: Tensor, bias: Tensor | None, kind: int, gated: bool) -> Output:
    check_rows(x, "x")
    check_floats(bias, "bias")
    check_shape(bias, x.shape[-1:], "bias")
    require(0 <= kind < len(reference.KINDS), "there is no activation number ", kind)
    return _halved(x) if gated else _like_x(x)


def _gated(gate: Tensor, value: Tensor, kind: int) -> Output:
    check_rows(gate, "gate")
    check_dtype(value, gate.dtype, "value")
    check_shape(value, gate.shape, "value")
    return _activated(gate, None, kind, False)


bias_activation = Operator(
    "bias_activation(Tensor x, Tensor? bias, int kind, bool gated) -> Tensor",
    outputs=_activated,
    reference=reference.bias_activation,
    replayable=True,
)
# Bitwise equal to `bias_activation(gate, None, kind, False) * value`, so it rounds twice.
gated_activation = Operator(
    "gated_activation(Tensor gate, Tensor value, int kind) -> Tensor",
    outputs=_gated,
    reference=reference.gated_activation,
    replayable=True,
)
gelu = Operator(
    "gelu(Tensor x) -> Tensor",
    outputs=_like_x,
    reference=reference.gelu,
    sharding=along_rows("x"),
    host_only=True,
    replayable=True,
)
gated_silu = Operator(
    "gated_silu(Tensor x) -> Tensor",
    outputs=_halved,
    reference=reference.gated_silu,
    sharding=along_rows("x"),
    replayable=True,
)


class ActivationBuilder(OpBuilder):
    """Builds `bias_activation`, `gated_silu` and `gelu`."""

    NAME = "activation"
    sources = ("cpu/kernel.cpp",)
    operators = (bias_activation, gated_activation, gated_silu, gelu)
