"""The linear op's operators, on weights in tiles."""

from typing import Any

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import (
    Output,
    check_dtype,
    check_floats,
    check_indices,
    check_rows,
    check_shape,
    require,
)

from . import reference
from ._layout import Layout

_FORMAT = "int in_features, int bits, int group_size"
LAYOUT = f"int out_features, {_FORMAT}"


def _check_layer(
    weight: Tensor, bias: Tensor | None, layout: Layout, like: Any = None, stack: Any = ()
) -> None:
    rows, width, bits, size = layout
    require(bits in (4, 8), "bits must be 4 or 8, not ", bits)
    fits = 0 < size <= width < 2**40
    require(fits, "group_size must be from 1 to in_features (", width, "), not ", size)
    require(rows > 0, "out_features must be positive, not ", rows)
    check_dtype(weight, torch.uint8, "weight")
    check_shape(weight, (*stack, *layout.shape_like(weight if like is None else like)), "weight")
    check_floats(bias, "bias")
    check_shape(bias, (rows,), "bias")


def product_of(x: Tensor, out_features: int, in_features: int, *, name: str = "x") -> Output:
    check_rows(x, name)
    fits = x.shape[-1] == in_features
    require(fits, name, " must end in ", in_features, " features, not ", x.shape)
    return Output((*x.shape[:-1], out_features), x.dtype)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, *layout: int) -> Output:
    _check_layer(weight, bias, Layout(*layout))
    return product_of(x, *layout[:2])


def _products(x: Tensor, weights: Any, biases: Any, sizes: list[int], *format: int) -> Output:
    counted = 0 < len(weights) == len(sizes) and len(biases) in (0, len(sizes))
    require(
        counted, "each of one or more weights needs its out_features, and a bias if any has one"
    )
    for weight, bias, size in zip(weights, biases or [None] * len(sizes), sizes, strict=True):
        _check_layer(weight, bias, Layout(size, *format), weights[0])
    return product_of(x, sum(sizes), format[0])


def _rows(weight: Tensor, indices: Tensor, dtype: torch.dtype, *layout: int) -> Output:
    _check_layer(weight, None, Layout(*layout))
    check_indices(indices, "indices")
    check_floats(dtype, "dtype")
    return Output((*indices.shape, layout[1]), dtype)


def _transposed(grad: Tensor, weight: Tensor, *layout: int) -> Output:
    _check_layer(weight, None, Layout(*layout))
    return product_of(grad, layout[1], layout[0], name="grad")


def _by_experts(x: Tensor, weight: Tensor, choices: Tensor, *layout: int) -> Output:
    _check_layer(weight, None, Layout(*layout), stack=weight.shape[:1] or (0,))
    product_of(x, *layout[:2])
    check_indices(choices, "choices")
    ranks = (x.dim(), choices.dim()) == (3, 2)
    fits = ranks and len(x) == len(choices) and x.shape[1] in (1, choices.shape[1])
    wanted = "x must have one row for each token or for each of its choices, not "
    require(fits, wanted, x.shape, " for ", choices.shape)
    return Output((*choices.shape, layout[0]), x.dtype)


def _expert_gradients(call: Any, grad: Tensor) -> dict[str, Tensor]:
    layout = Layout(call.out_features, call.in_features, call.bits, call.group_size)

    def product(rows: Tensor, expert: int) -> Tensor:
        return transposed_linear(rows, call.weight[expert], *layout)

    each = reference.by_experts(grad, call.choices, len(call.weight), call.in_features, product)
    return {"x": each.sum_to_size(call.x.shape)}


def gradients(call: Any, grad: Tensor, transposed: Any = None) -> dict[str, Tensor]:
    """The weight is frozen, and the gradient passes straight through the input's rounding."""
    grads = {}
    if "x" in call.needs:
        layout = Layout(call.out_features, call.in_features, call.bits, call.group_size)
        grads["x"] = (transposed or transposed_linear)(grad, call.weight, *layout)
    if "bias" in call.needs:
        grads["bias"] = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32)
    return grads


quantized_linear = Operator(
    f"quantized_linear(Tensor x, Tensor weight, Tensor? bias, {LAYOUT}) -> Tensor",
    outputs=_product,
    reference=reference.quantized_linear,
    saves=("weight",),
    backward=gradients,
    autocast=lambda device_type, *args: torch.get_autocast_dtype(device_type),
    replayable=True,
)
quantized_linears = Operator(
    "quantized_linears(Tensor x, Tensor[] weights, Tensor[] biases, int[] out_features,"
    f" {_FORMAT}) -> Tensor",
    outputs=_products,
    reference=reference.quantized_linears,
    replayable=True,
)
weight_rows = Operator(
    f"weight_rows(Tensor weight, Tensor indices, ScalarType dtype, {LAYOUT}) -> Tensor",
    outputs=_rows,
    reference=reference.weight_rows,
    replayable=True,
)
transposed_linear = Operator(
    f"transposed_linear(Tensor grad, Tensor weight, {LAYOUT}) -> Tensor",
    outputs=_transposed,
    reference=reference.transposed_linear,
)
expert_linear = Operator(
    f"expert_linear(Tensor x, Tensor weight, Tensor choices, {LAYOUT}) -> Tensor",
    outputs=_by_experts,
    reference=reference.expert_linear,
    backward=_expert_gradients,
    autocast=quantized_linear.autocast,
    replayable=True,
)


class LinearBuilder(OpBuilder):
    """Products with int8 or int4 weights, packed as `_layout.py` describes.

    `quantized_linears` applies several weights to one input and joins the results along the last
    dimension; its `biases` are all there or all absent. `weight_rows` dequantizes chosen rows.
    `transposed_linear` is `grad @ weight`, with nothing rounded. `expert_linear` applies to each
    token the matrices of a stack that its row of `choices` names.
    """

    NAME = "linear"
    sources = ("kernel.cpp",)
    operators = (quantized_linear, quantized_linears, weight_rows, transposed_linear, expert_linear)
