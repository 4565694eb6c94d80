"""Reorders and joins tensors. A quantized matrix, or a stack of them, is never rounded again."""

import math
from collections.abc import Callable, Sequence
from typing import TypeGuard

import torch
from torch import Tensor

from opdeck.ops.linear.compact import HALF_BLOCK
from opdeck.ops.linear.layout import BLOCK, TILE, Codes, Layout
from opdeck.ops.linear.schemes import SCHEMES, TABLES, Levels, Scales, Scheme
from opdeck.quantization.packed_tensor import has_codes
from opdeck.quantization.packings import slicing
from opdeck.quantization.packings.matrix import PackedMatrix
from opdeck.quantization.weight import QuantizedWeight, from_matrix


def floats(tensor: Tensor) -> Tensor:
    return (
        tensor.dequantize(torch.float32) if isinstance(tensor, QuantizedWeight) else tensor.float()
    )


def take_rows(tensor: Tensor, order: Tensor | None, axis: int) -> Tensor:
    if order is None:
        return tensor
    if not _has_plain_codes(tensor):
        return tensor.index_select(axis, order.to(tensor.device))

    def take(matrix: PackedMatrix) -> PackedMatrix:
        codes = Codes(*(None if part is None else part[order] for part in matrix.codes()[0]))
        layout = matrix.layout._replace(out_features=len(order))
        return _pack(codes, layout, SCHEMES.get(matrix.packing))

    return _for_each_matrix(take, [tensor])


def take_columns(tensor: Tensor, order: Tensor | None) -> Tensor:
    """Groups move with their scales. Scales that shared a unit become floats."""
    if order is None:
        return tensor
    if not _has_plain_codes(tensor) or not (size := _longest_run(order, tensor)):
        return tensor.index_select(-1, order.to(tensor.device))

    def take(matrix: PackedMatrix) -> PackedMatrix:
        (values, scale, offset, _), scheme = matrix.codes()[0], SCHEMES.get(matrix.packing)
        groups = order[::size] // matrix.layout.group_size
        offset = None if offset is None else offset[:, groups]
        if scheme and scheme.units:
            scheme = scheme._replace(scales=Scales.FLOAT32)
        layout = matrix.layout._replace(group_size=size)
        return _pack(Codes(values[:, order], scale[:, groups], offset), layout, scheme)

    return _for_each_matrix(take, [tensor])


def join_rows(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Matrices of different block types are widened to a scheme that holds them all."""
    if not all(map(_has_plain_codes, tensors)):
        return torch.cat([*map(floats, tensors)], axis)
    return _for_each_matrix(_join, tensors)


def _join(*matrices: PackedMatrix) -> PackedMatrix:
    first = matrices[0]
    layout = first.layout._replace(out_features=sum(m.layout.out_features for m in matrices))
    kinds = {(m.packing, m.layout[1:], m.parts[0].shape[1:]) for m in matrices}
    scheme, has_tiles = SCHEMES.get(first.packing), first.packing in ("tiles", *SCHEMES)
    if len(kinds) == 1 and has_tiles and not any(m.layout.out_features % TILE for m in matrices):
        return PackedMatrix([torch.cat([m.parts[0] for m in matrices])], first.packing, layout)
    pieces = [matrix.codes()[0] for matrix in matrices]
    if len(kinds) > 1:
        bits, size = max(map(_level_bits, matrices)), math.gcd(*(m.layout[3] for m in matrices))
        has_offset = any(codes.offset is not None for codes in pieces)
        layout = layout._replace(bits=bits, group_size=size)
        scheme = Scheme(Levels.OFFSETS if has_offset else Levels.SIGNED, Scales.FLOAT32)
        pieces = [_widened(*pair, size, has_offset) for pair in zip(pieces, matrices, strict=True)]
    parts = zip(*pieces, strict=True)
    codes = Codes(*(None if each[0] is None else torch.cat(each) for each in parts))
    return _pack(codes, layout, scheme)


def _widened(codes: Codes, matrix: PackedMatrix, size: int, has_offset: bool) -> Codes:
    """With float scales, for groups of that size."""
    repeats, values = matrix.layout.group_size // size, codes.values
    scale = codes.scale.float().repeat_interleave(repeats, 1)
    if codes.offset is not None:
        return Codes(values, scale, codes.offset.float().repeat_interleave(repeats, 1))
    if not has_offset:
        return Codes(values, scale, None)
    middle = 2 ** (_level_bits(matrix) - 1)
    return Codes((values.short() + middle).to(torch.uint8), scale, -middle * scale)


def _level_bits(matrix: PackedMatrix) -> int:
    scheme = SCHEMES.get(matrix.packing)
    return 8 if scheme and scheme.levels in TABLES else matrix.layout.bits


def _longest_run(order: Tensor, weight: QuantizedWeight) -> int:
    """The size of the groups that such an order keeps whole, or 0 if there is none."""
    for size in (weight.group_size, BLOCK, HALF_BLOCK):
        is_possible = size != HALF_BLOCK or weight.packing in SCHEMES
        if is_possible and len(order) % size == 0:
            groups = (order // weight.group_size).view(-1, size)
            if (groups == groups[:, :1]).all():
                return size
    return 0


def _has_plain_codes(tensor: Tensor) -> TypeGuard[QuantizedWeight]:
    return has_codes(tensor) and "reordered" not in tensor.packing


def _pack(codes: Codes, layout: Layout, scheme: Scheme | None) -> PackedMatrix:
    if scheme is None:
        return PackedMatrix.from_codes(codes, layout)
    return PackedMatrix.in_scheme(codes, layout, scheme)


def _for_each_matrix(
    function: Callable[..., PackedMatrix], weights: Sequence[Tensor]
) -> QuantizedWeight:
    first, *_ = matrices = [weight.matrix.to(torch.device("cpu")) for weight in weights]
    if not first.stack:
        return from_matrix(function(*matrices), weights[0].dtype)
    results = [function(*(m.pick(index) for m in matrices)) for index in range(*first.stack)]
    return from_matrix(slicing.stack(results), weights[0].dtype)
