"""The linear op's operators, on weights in tiles."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import Output, check_dtype, check_floats, check_indices, check_shape

from . import gradients, planar_operators, reference
from .checks import FORMAT, LAYOUT, check_counts, check_layout, product_of, routed_product_of
from .layout import Layout


def _check_layer(
    weight: Tensor, bias: Tensor | None, layout: Layout, like: Any = None, stack: Any = ()
) -> None:
    check_layout(layout)
    check_dtype(weight, torch.uint8, "weight")
    check_shape(weight, (*stack, *layout.shape_like(weight if like is None else like)), "weight")
    check_floats(bias, "bias")
    check_shape(bias, (layout.out_features,), "bias")


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, *layout: int) -> Output:
    _check_layer(weight, bias, Layout(*layout))
    return product_of(x, *layout[:2])


def _products(x: Tensor, weights: Any, biases: Any, sizes: list[int], *format: int) -> Output:
    check_counts(weights, biases, sizes)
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
    return routed_product_of(x, choices, *layout[:2])


transposed_linear = Operator(
    f"transposed_linear(Tensor grad, Tensor weight, {LAYOUT}) -> Tensor",
    outputs=_transposed,
    reference=reference.transposed_linear,
)
quantized_linear = Operator(
    f"quantized_linear(Tensor x, Tensor weight, Tensor? bias, {LAYOUT}) -> Tensor",
    outputs=_product,
    reference=reference.quantized_linear,
    saves=("weight",),
    backward=partial(gradients.of_linear, transposed_linear),
    autocast=lambda device_type, *args: torch.get_autocast_dtype(device_type),
    replayable=True,
)
quantized_linears = Operator(
    "quantized_linears(Tensor x, Tensor[] weights, Tensor[] biases, int[] out_features,"
    f" {FORMAT}) -> Tensor",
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
expert_linear = Operator(
    f"expert_linear(Tensor x, Tensor weight, Tensor choices, {LAYOUT}) -> Tensor",
    outputs=_by_experts,
    reference=reference.expert_linear,
    backward=partial(gradients.of_experts, transposed_linear),
    autocast=quantized_linear.autocast,
    replayable=True,
)


class LinearBuilder(OpBuilder):
    """Products with int8 or int4 weights, packed as `_layout.py` or `_planes.py` describes.

    `quantized_linears` applies several weights to one input and joins the results along the last
    dimension; its `biases` are all there or all absent. `weight_rows` dequantizes chosen rows.
    `transposed_linear` is `grad @ weight`, with nothing rounded. `expert_linear` applies to each
    token the matrices of a stack that its row of `choices` names.
    """

    NAME = "linear"
    sources = ("cpu/kernel.cpp",)
    operators = (
        *(quantized_linear, quantized_linears, weight_rows, transposed_linear, expert_linear),
        *planar_operators.OPERATORS,
    )
