"""The operators of low-rank adapters, and their checks."""

from collections.abc import Sequence

from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import Output, check_dtype, check_rows, check_shape, require

from . import reference


def _height(weight: Tensor, x: Tensor, width: int, name: str) -> int:
    check_dtype(weight, x.dtype, name)
    require(weight.dim() == 2, name, " must have two dimensions, not ", weight.shape)
    check_shape(weight, (weight.shape[0], width), name)
    return weight.shape[0]


def _product(x: Tensor, weight: Tensor) -> Output:
    check_rows(x, "x")
    return Output((*x.shape[:-1], _height(weight, x, x.shape[-1], "weight")), x.dtype)


def _sums(
    ys: Sequence[Tensor],
    x: Tensor,
    downs: Sequence[Tensor],
    ups: Sequence[Tensor],
    scales: Sequence[float],
) -> Output:
    is_complete = 0 < len(ys) == len(downs) == len(ups) == len(scales)
    require(is_complete, "each of one or more ys needs its two factors and its scale")
    check_rows(x, "x")
    check_rows(ys[0], "y")
    width = 0
    for y, down, up in zip(ys, downs, ups, strict=True):
        height = _height(up, x, _height(down, x, x.shape[-1], "down"), "up")
        check_dtype(y, ys[0].dtype, "y")
        check_shape(y, (*x.shape[:-1], height), "y")
        width += height
    return Output((*x.shape[:-1], width), ys[0].dtype)


thin_linear = Operator(
    "thin_linear(Tensor x, Tensor weight) -> Tensor",
    outputs=_product,
    reference=reference.thin_linear,
    replayable=True,
)
add_low_rank = Operator(
    "add_low_rank(Tensor[] ys, Tensor x, Tensor[] downs, Tensor[] ups, float[] scales) -> Tensor",
    outputs=_sums,
    reference=reference.add_low_rank,
    host_only=True,
    replayable=True,
)


class LowRankBuilder(OpBuilder):
    """Builds the products of LoRA adapters. It has no public function.

    The operator `thin_linear` is a batch-invariant `x @ weight.T` for a float matrix with few rows
    or few columns. `add_low_rank` concatenates `y + thin_linear(thin_linear(x, down), up) * scale`
    for several adapters, in the dtype of `ys`. It rounds wherever those separate calls would.
    """

    NAME = "low_rank"
    sources = ("cpu/kernel.cpp",)
    operators = (thin_linear, add_low_rank)
