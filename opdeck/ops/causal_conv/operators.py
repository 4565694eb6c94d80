"""The causal convolution's operator and its checks."""

from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import Output, check_dtype, check_floats, check_shape, require
from opdeck.ops._common.in_place import check_writable

from . import reference

MAX_TAPS = 16


def check_dimensions(x: Tensor, weight: Tensor) -> None:
    require(x.dim() == 3, "x must have three dimensions, not ", x.shape)
    require(weight.dim() == 2, "weight must have two dimensions, not ", weight.shape)


def _convolved(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor) -> Output:
    check_floats(x, "x")
    for name, tensor in (("weight", weight), ("bias", bias), ("state", state)):
        check_dtype(tensor, x.dtype, name)
    check_dimensions(x, weight)
    (batch, _, channels), taps = x.shape, weight.shape[1]
    require(0 < taps <= MAX_TAPS, "weight must have from 1 to ", MAX_TAPS, " taps, not ", taps)
    check_shape(weight, (channels, taps), "weight")
    check_shape(bias, (channels,), "bias")
    kept = max(state.shape[2] if state.dim() == 3 else 0, taps - 1)
    check_shape(state, (batch, channels, kept), "state")
    check_writable(state, "state")
    return Output(x.shape, x.dtype)


causal_conv_ = Operator(
    "causal_conv_(Tensor x, Tensor weight, Tensor? bias, bool silu, Tensor(a!) state) -> Tensor",
    outputs=_convolved,
    reference=reference.causal_conv_,
    replayable=True,
)


class CausalConvBuilder(OpBuilder):
    """Builds `causal_conv`."""

    NAME = "causal_conv"
    sources = ("cpu/kernel.cpp",)
    operators = (causal_conv_,)
