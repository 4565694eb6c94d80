"""Each linear operator's `outputs`: the checks of its arguments, and its result's description."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opdeck.op_builder.checks import (
    Output,
    check_dtype,
    check_floats,
    check_indices,
    check_rows,
    check_shape,
    require,
)

from .packings import compact, planes
from .packings.layout import Layout
from .packings.schemes import NUMBERED, Scheme

Tensors = Sequence[Tensor]


def quantized_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *layout: int) -> Output:
    _check_tiles(weight, bias, Layout(*layout), like=weight)
    return product_of(x, *layout[:2])


def quantized_linears(
    x: Tensor, weights: Tensors, biases: Tensors, sizes: list[int], *format: int
) -> Output:
    _check_counts(weights, biases, sizes)
    for number, size in enumerate(sizes):
        bias = biases[number] if biases else None
        _check_tiles(weights[number], bias, Layout(size, *format), like=weights[0])
    return product_of(x, sum(sizes), format[0])


def weight_rows(weight: Tensor, indices: Tensor, dtype: torch.dtype, *layout: int) -> Output:
    _check_tiles(weight, None, Layout(*layout), like=weight)
    return _rows_of(indices, dtype, layout[1])


def transposed_linear(grad: Tensor, weight: Tensor, *layout: int) -> Output:
    _check_tiles(weight, None, Layout(*layout), like=weight)
    return product_of(grad, layout[1], layout[0], name="grad")


def expert_linear(x: Tensor, weight: Tensor, choices: Tensor, *layout: int) -> Output:
    _check_tiles(weight, None, Layout(*layout), like=weight, stack=weight.shape[:1] or (0,))
    return _routed_product_of(x, choices, *layout[:2])


def planar_linear(
    x: Tensor, weight: Tensor, grid: Tensor, bias: Tensor | None, *layout: int
) -> Output:
    _check_planes(weight, grid, bias, Layout(*layout))
    return product_of(x, *layout[:2])


def planar_linears(
    x: Tensor, weights: Tensors, grids: Tensors, biases: Tensors, sizes: list[int], *format: int
) -> Output:
    _check_counts(weights, biases, sizes)
    require(len(grids) == len(weights), "each weight needs its grid")
    for number, size in enumerate(sizes):
        bias = biases[number] if biases else None
        _check_planes(weights[number], grids[number], bias, Layout(size, *format))
        check_dtype(grids[number], grids[0].dtype, "grid")
    return product_of(x, sum(sizes), format[0])


def planar_rows(
    weight: Tensor, grid: Tensor, indices: Tensor, dtype: torch.dtype, *layout: int
) -> Output:
    _check_planes(weight, grid, None, Layout(*layout))
    return _rows_of(indices, dtype, layout[1])


def planar_experts(
    x: Tensor, weight: Tensor, grid: Tensor, choices: Tensor, *layout: int
) -> Output:
    _check_planes(weight, grid, None, Layout(*layout), stack=weight.shape[:1] or (0,))
    return _routed_product_of(x, choices, *layout[:2])


def compact_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *format: int) -> Output:
    _check_compact(weight, bias, format)
    return product_of(x, *format[:2])


def compact_linears(
    x: Tensor, weights: Tensors, biases: Tensors, sizes: list[int], width: int, *formats: list[int]
) -> Output:
    _check_counts(weights, biases, sizes)
    counted = all(len(each) == len(sizes) for each in formats)
    require(counted, "each weight needs its bits, group size, levels and scales")
    for number, (size, *format) in enumerate(zip(sizes, *formats, strict=True)):
        bias = biases[number] if biases else None
        _check_compact(weights[number], bias, (size, width, *format))
    return product_of(x, sum(sizes), width)


def compact_rows(weight: Tensor, indices: Tensor, dtype: torch.dtype, *format: int) -> Output:
    _check_compact(weight, None, format)
    return _rows_of(indices, dtype, format[1])


def compact_transposed(grad: Tensor, weight: Tensor, *format: int) -> Output:
    _check_compact(weight, None, format)
    return product_of(grad, format[1], format[0], name="grad")


def compact_experts(x: Tensor, weight: Tensor, choices: Tensor, *format: int) -> Output:
    _check_compact(weight, None, format, stack=weight.shape[:1] or (0,))
    return _routed_product_of(x, choices, *format[:2])


def linear_on_rows(
    x: Tensor, weight: Tensor, grid: Tensor, bias: Tensor | None, *layout: int
) -> Output:
    _check_bias(bias, Layout(*layout))
    return product_of(x, *layout[:2])


def prepared_linear(
    x: Tensor, weight: Tensor, grid: Tensor, numbers: Tensor, bias: Tensor | None, *layout: int
) -> Output:
    _check_bias(bias, Layout(*layout))
    return product_of(x, *layout[:2])


def widened_linear(
    x: Tensor,
    weight: Tensor,
    numbers: Tensor,
    grid: Tensor,
    units: Tensor,
    bias: Tensor | None,
    *format: int,
) -> Output:
    _check_scheme(format)
    _check_bias(bias, Layout(*format[:4]))
    return product_of(x, *format[:2])


def product_of(x: Tensor, out_features: int, in_features: int, *, name: str = "x") -> Output:
    check_rows(x, name)
    fits = x.shape[-1] == in_features
    require(fits, name, " must end in ", in_features, " features, not ", x.shape)
    return Output((*x.shape[:-1], out_features), x.dtype)


def _routed_product_of(x: Tensor, choices: Tensor, out_features: int, in_features: int) -> Output:
    product_of(x, out_features, in_features)
    check_indices(choices, "choices")
    ranks = (x.dim(), choices.dim()) == (3, 2)
    fits = ranks and len(x) == len(choices) and x.shape[1] in (1, choices.shape[1])
    wanted = "x must have one row for each token or for each of its choices, not "
    require(fits, wanted, x.shape, " for ", choices.shape)
    return Output((*choices.shape, out_features), x.dtype)


def _rows_of(indices: Tensor, dtype: torch.dtype, in_features: int) -> Output:
    check_indices(indices, "indices")
    check_floats(dtype, "dtype")
    return Output((*indices.shape, in_features), dtype)


def _check_tiles(
    weight: Tensor, bias: Tensor | None, layout: Layout, like: Tensor, stack: Sequence[int] = ()
) -> None:
    """Its groups must be as wide as those of `like`."""
    _check_layout(layout)
    check_dtype(weight, torch.uint8, "weight")
    check_shape(weight, (*stack, *layout.shape_like(like)), "weight")
    _check_bias(bias, layout)


def _check_planes(
    weight: Tensor, grid: Tensor, bias: Tensor | None, layout: Layout, stack: Sequence[int] = ()
) -> None:
    _check_layout(layout)
    require(planes.takes(layout), "group_size must be in_features or a multiple of 32")
    words, numbers = planes.shapes_of(layout)
    check_dtype(weight, torch.int16, "weight")
    check_shape(weight, (*stack, *words), "weight")
    check_floats(grid, "grid")
    check_shape(grid, (*stack, *numbers), "grid")
    _check_bias(bias, layout)


def _check_compact(
    weight: Tensor, bias: Tensor | None, format: Sequence[int], stack: Sequence[int] = ()
) -> None:
    layout, scheme = _check_scheme(format)
    check_dtype(weight, torch.uint8, "weight")
    check_shape(weight, (*stack, *compact.shape_of(layout, scheme)), "weight")
    _check_bias(bias, layout)


def _check_scheme(format: Sequence[int]) -> tuple[Layout, Scheme]:
    layout, (levels, scales) = Layout(*format[:4]), format[4:]
    require((levels, scales) in NUMBERED, "no scheme has levels ", levels, " and scales ", scales)
    scheme = NUMBERED[levels, scales]
    _check_sizes(layout)
    obstacle = compact.obstacle(layout, scheme)
    require(obstacle is None, obstacle)
    return layout, scheme


def _check_bias(bias: Tensor | None, layout: Layout) -> None:
    check_floats(bias, "bias")
    check_shape(bias, (layout.out_features,), "bias")


def _check_layout(layout: Layout) -> None:
    require(layout.bits in (4, 8), "bits must be 4 or 8, not ", layout.bits)
    _check_sizes(layout)


def _check_sizes(layout: Layout) -> None:
    rows, width, _, size = layout
    fits = 0 < size <= width < 2**40
    require(fits, "group_size must be from 1 to in_features (", width, "), not ", size)
    require(rows > 0, "out_features must be positive, not ", rows)


def _check_counts(weights: Tensors, biases: Tensors, sizes: list[int]) -> None:
    counted = 0 < len(weights) == len(sizes) and len(biases) in (0, len(sizes))
    require(
        counted, "each of one or more weights needs its out_features, and a bias if any has one"
    )
