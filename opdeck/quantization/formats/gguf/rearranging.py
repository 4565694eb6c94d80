"""Permutes a tensor's rows or columns. A quantized weight is never rounded again."""

from collections.abc import Callable
from typing import TypeGuard

import torch
from torch import Tensor

from opdeck.ops.linear.packings.compact import HALF_BLOCK
from opdeck.ops.linear.packings.layout import BLOCK, Codes
from opdeck.ops.linear.packings.schemes import SCHEMES, Scales
from opdeck.quantization.packed_tensor import has_codes
from opdeck.quantization.packings import slicing
from opdeck.quantization.packings.matrix import PackedMatrix
from opdeck.quantization.packings.registry import WITH_COLUMNS
from opdeck.quantization.weight import QuantizedWeight, from_matrix


def floats(tensor: Tensor) -> Tensor:
    return (
        tensor.dequantize(torch.float32) if isinstance(tensor, QuantizedWeight) else tensor.float()
    )


def take_rows(tensor: Tensor, order: Tensor | None, axis: int) -> Tensor:
    if order is None:
        return tensor
    if not (has_codes(tensor) and isinstance(tensor, QuantizedWeight)):
        return tensor.index_select(axis, order.to(tensor.device))

    def take(matrix: PackedMatrix) -> PackedMatrix:
        if matrix.packing in WITH_COLUMNS:
            part = WITH_COLUMNS[matrix.packing][1]
            return take(matrix.without_columns()).with_columns(part, matrix.parts[-1])
        whole, columns = matrix.codes()
        codes = Codes._make(None if part is None else part[order] for part in whole)
        layout = matrix.layout._replace(out_features=len(order))
        if scheme := SCHEMES.get(matrix.packing):
            return PackedMatrix.in_scheme(codes, layout, scheme)
        return PackedMatrix.from_codes(codes, layout, columns)

    return _for_each_matrix(take, tensor)


def take_columns(tensor: Tensor, order: Tensor | None) -> Tensor:
    """Permutes the columns. Groups move with their scales, which become fp32 if they had units."""
    if order is None:
        return tensor
    if not _has_plain_codes(tensor) or not (size := _longest_run(order, tensor)):
        return tensor.index_select(-1, order.to(tensor.device))

    def take(matrix: PackedMatrix) -> PackedMatrix:
        (values, scale, offset, _), scheme = matrix.codes()[0], SCHEMES.get(matrix.packing)
        groups = order[::size] // matrix.layout.group_size
        offset = None if offset is None else offset[:, groups]
        codes = Codes(values[:, order], scale[:, groups], offset)
        layout = matrix.layout._replace(group_size=size)
        if scheme is None:
            return PackedMatrix.from_codes(codes, layout)
        scales = Scales.FLOAT32 if scheme.units else scheme.scales
        return PackedMatrix.in_scheme(codes, layout, scheme._replace(scales=scales))

    return _for_each_matrix(take, tensor)


def _longest_run(order: Tensor, weight: QuantizedWeight) -> int:
    """The largest group size that the permutation keeps intact, or 0 if there is none."""
    for size in (weight.group_size, BLOCK, HALF_BLOCK):
        is_possible = size != HALF_BLOCK or weight.matrix.compact_packing is not None
        if is_possible and len(order) % size == 0:
            groups = (order // weight.group_size).view(-1, size)
            if (groups == groups[:, :1]).all():
                return size
    return 0


def _has_plain_codes(tensor: Tensor) -> TypeGuard[QuantizedWeight]:
    return has_codes(tensor) and not any(
        kind in tensor.packing for kind in ("reordered", "divided")
    )


def _for_each_matrix(
    function: Callable[[PackedMatrix], PackedMatrix], weight: QuantizedWeight
) -> QuantizedWeight:
    matrix = weight.matrix.to(torch.device("cpu"))
    if not matrix.stack:
        return from_matrix(function(matrix), weight.dtype)
    results = [function(matrix.pick(index)) for index in range(*matrix.stack)]
    return from_matrix(slicing.stack(results), weight.dtype)
