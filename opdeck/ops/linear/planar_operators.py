"""The linear op's operators on weights in planes. Each does what its twin on tiles does."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdeck.op_builder import Operator
from opdeck.op_builder.checks import (
    Output,
    check_dtype,
    check_floats,
    check_indices,
    check_shape,
    require,
)

from . import gradients, planes, reference
from .checks import FORMAT, LAYOUT, check_counts, check_layout, product_of, routed_product_of
from .layout import Layout


def _check_layer(weight: Tensor, grid: Tensor, bias: Any, layout: Layout, stack: Any = ()) -> None:
    check_layout(layout)
    require(planes.takes(layout), "group_size must be in_features or a multiple of 32")
    words, numbers = planes.shapes_of(layout)
    check_dtype(weight, torch.int16, "weight")
    check_shape(weight, (*stack, *words), "weight")
    check_floats(grid, "grid")
    check_shape(grid, (*stack, *numbers), "grid")
    check_floats(bias, "bias")
    check_shape(bias, (layout.out_features,), "bias")


def _product(x: Tensor, weight: Tensor, grid: Tensor, bias: Any, *layout: int) -> Output:
    _check_layer(weight, grid, bias, Layout(*layout))
    return product_of(x, *layout[:2])


def _products(x: Tensor, weights: Any, grids: Any, biases: Any, sizes: Any, *format: int) -> Output:
    check_counts(weights, biases, sizes)
    require(len(grids) == len(weights), "each weight needs its grid")
    for *layer, size in zip(weights, grids, biases or [None] * len(sizes), sizes, strict=True):
        _check_layer(*layer, Layout(size, *format))  # type: ignore[call-arg]
        check_dtype(layer[1], grids[0].dtype, "grid")
    return product_of(x, sum(sizes), format[0])


def _rows(weight: Tensor, grid: Tensor, indices: Tensor, dtype: Any, *layout: int) -> Output:
    _check_layer(weight, grid, None, Layout(*layout))
    check_indices(indices, "indices")
    check_floats(dtype, "dtype")
    return Output((*indices.shape, layout[1]), dtype)


def _by_experts(x: Tensor, weight: Tensor, grid: Tensor, choices: Tensor, *layout: int) -> Output:
    _check_layer(weight, grid, None, Layout(*layout), stack=weight.shape[:1] or (0,))
    return routed_product_of(x, choices, *layout[:2])


planar_rows = Operator(
    f"planar_rows(Tensor weight, Tensor grid, Tensor indices, ScalarType dtype, {LAYOUT})"
    " -> Tensor",
    outputs=_rows,
    reference=reference.planar_rows,
    device_only=True,
)
_transposed = partial(gradients.through_rows, planar_rows)
planar_linear = Operator(
    f"planar_linear(Tensor x, Tensor weight, Tensor grid, Tensor? bias, {LAYOUT}) -> Tensor",
    outputs=_product,
    reference=reference.planar_linear,
    saves=("weight", "grid"),
    backward=partial(gradients.of_linear, _transposed),
    autocast=lambda device_type, *args: torch.get_autocast_dtype(device_type),
    device_only=True,
)
planar_linears = Operator(
    "planar_linears(Tensor x, Tensor[] weights, Tensor[] grids, Tensor[] biases,"
    f" int[] out_features, {FORMAT}) -> Tensor",
    outputs=_products,
    reference=reference.planar_linears,
    device_only=True,
)
planar_experts = Operator(
    f"planar_experts(Tensor x, Tensor weight, Tensor grid, Tensor choices, {LAYOUT}) -> Tensor",
    outputs=_by_experts,
    reference=reference.planar_experts,
    backward=partial(gradients.of_experts, _transposed),
    autocast=planar_linear.autocast,
    device_only=True,
)
OPERATORS = (planar_linear, planar_linears, planar_rows, planar_experts)
