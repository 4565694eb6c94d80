"""The float product's operator, and its checks."""

from torch import Tensor, int32

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import Output, check_dtype, check_rows, check_shape, require

from . import reference


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor | None) -> Output:
    check_rows(x, "x")
    check_dtype(weight, x.dtype, "weight")
    dimensions = 2 if ends is None else 3
    is_right = weight.dim() == dimensions
    require(is_right, "weight must have ", dimensions, " dimensions, not ", weight.shape)
    check_shape(weight, (*weight.shape[:-1], x.shape[-1]), "weight")
    if bias is not None:
        check_dtype(bias, x.dtype, "bias")
        check_shape(bias, weight.shape[:-1], "bias")
    if ends is not None:
        check_dtype(ends, int32, "ends")
        check_shape(ends, weight.shape[:1], "ends")
    return Output((*x.shape[:-1], weight.shape[-2]), x.dtype)


float_linear = Operator(
    "float_linear(Tensor x, Tensor weight, Tensor? bias, Tensor? ends) -> Tensor",
    outputs=_product,
    reference=reference.float_linear,
    host_only=True,
    replayable=True,
)


class FloatLinearBuilder(OpBuilder):
    """Builds the CPU's batch-invariant float product, which generation and batching use.

    It has no public function. Its operator, `float_linear`, is `x @ weight.T + bias`, summed in
    fp32. The order of the sums depends on the weight's width and on whether it is a transposed
    view, and not on the number of rows or threads.

    With `ends`, the weight and the bias are stacks of experts. Row `i` takes the first matrix whose
    end is above `i`, and gives zeros if there is none.
    """

    NAME = "float_linear"
    sources = ("cpu/kernel.cpp",)
    operators = (float_linear,)
