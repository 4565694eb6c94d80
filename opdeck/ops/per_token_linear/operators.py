"""The per-token products' operators, and their checks."""

from collections.abc import Sequence
from types import SimpleNamespace

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import Output, require
from opdeck.ops.activation.reference import KINDS
from opdeck.ops.linear import checks, gradients
from opdeck.ops.linear.operators import quantized_linear, transposed_linear
from opdeck.ops.linear.packings.layout import BLOCK

from . import reference

_FORMAT = "int in_features, int group_size"
_MAX_IN_FEATURES = 1 << 16  # a group's sums then fit 32 bits


def takes(in_features: int, group_size: int) -> bool:
    """Whether the operators take int8 tiles of this format."""
    is_in_blocks = group_size > 0 and group_size % BLOCK == 0 and in_features % group_size == 0
    return is_in_blocks and 0 < in_features <= _MAX_IN_FEATURES


def _checked_format(in_features: int, group_size: int) -> tuple[int, int, int]:
    """As the `linear` op's checks take it."""
    rule = (
        f"a weight needs 1 to {_MAX_IN_FEATURES} columns in whole groups of a multiple of 32, not "
    )
    require(takes(in_features, group_size), rule, in_features, " in groups of ", group_size)
    return in_features, 8, group_size


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, size: int, *format: int) -> Output:
    return checks.quantized_linear(x, weight, bias, size, *_checked_format(*format))


def _products(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], sizes: list[int], *format: int
) -> Output:
    return checks.quantized_linears(x, weights, biases, sizes, *_checked_format(*format))


def _feed_forward(
    x: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    kind: int,
    down: Tensor,
    down_bias: Tensor | None,
    out_features: int,
    hidden_features: int,
    in_features: int,
    group_size: int,
) -> Output:
    require(0 <= kind < len(KINDS), "there is no activation number ", kind)
    shape, dtype = _product(x, up, up_bias, hidden_features, in_features, group_size)
    hidden = torch.empty(shape, dtype=dtype, device="meta")
    return _product(hidden, down, down_bias, out_features, hidden_features, group_size)


def _backward(call: SimpleNamespace, grad: Tensor) -> gradients.Gradients:
    return gradients.of_linear(transposed_linear, SimpleNamespace(**vars(call), bits=8), grad)


per_token_linear = Operator(
    "per_token_linear(Tensor x, Tensor weight, Tensor? bias, int out_features,"
    f" {_FORMAT}) -> Tensor",
    outputs=_product,
    reference=reference.per_token_linear,
    saves=("weight",),
    backward=_backward,
    autocast=quantized_linear.autocast,
    host_only=True,
    replayable=True,
)
per_token_linears = Operator(
    "per_token_linears(Tensor x, Tensor[] weights, Tensor[] biases, int[] out_features,"
    f" {_FORMAT}) -> Tensor",
    outputs=_products,
    reference=reference.per_token_linears,
    host_only=True,
    replayable=True,
)
# Bitwise equal to a product, `bias_activation` with no bias, and another product.
per_token_feed_forward = Operator(
    "per_token_feed_forward(Tensor x, Tensor up, Tensor? up_bias, int kind, Tensor down,"
    f" Tensor? down_bias, int out_features, int hidden_features, {_FORMAT}) -> Tensor",
    outputs=_feed_forward,
    reference=reference.per_token_feed_forward,
    host_only=True,
    replayable=True,
)


class PerTokenLinearBuilder(OpBuilder):
    """Builds the CPU's int8 products for encoders. It has no public function.

    Its operators are the `linear` op's on int8 tiles, except that `x` is quantized with one scale
    for each token and not for each 32 values. So integer sums run through a whole group.
    """

    NAME = "per_token_linear"
    sources = ("cpu/kernel.cpp",)
    operators = (per_token_linear, per_token_linears, per_token_feed_forward)
