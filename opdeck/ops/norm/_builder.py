from opdeck.op_builder import OpBuilder

_COMMON = "Tensor? weight, Tensor? bias, float eps, bool rms"

# The bits of norm_backward's `wanted`. A gradient that is not wanted comes back empty.
INPUT_GRAD, WEIGHT_GRAD, BIAS_GRAD = 1, 2, 4


class NormBuilder(OpBuilder):
    """The `_forward` operators also return the fp32 mean and reciprocal deviation of each row,
    and have autograd formulas. The plain ones skip both, which halves the cost of a small call."""

    NAME = "norm"
    sources = ("kernel.cpp",)
    schemas = (
        f"norm(Tensor x, {_COMMON}) -> Tensor",
        f"add_norm(Tensor x, Tensor residual, {_COMMON}) -> (Tensor, Tensor)",
        f"norm_forward(Tensor x, {_COMMON}) -> (Tensor, Tensor, Tensor)",
        f"add_norm_forward(Tensor x, Tensor residual, {_COMMON})"
        " -> (Tensor, Tensor, Tensor, Tensor)",
        "norm_backward(Tensor grad, Tensor? grad_sum, Tensor x, Tensor mean, Tensor rstd,"
        " Tensor? weight, int wanted, bool rms) -> (Tensor, Tensor, Tensor)",
    )
