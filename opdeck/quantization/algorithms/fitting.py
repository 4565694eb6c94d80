"""Chooses the codes and scales that stand for a float weight."""

from collections.abc import Callable

import torch
from torch import Tensor

from opdeck.ops import quantizer
from opdeck.ops.linear.layout import BLOCK, TILE, Codes, Layout
from opdeck.ops.quantizer import operators
from opdeck.quantization.packings.matrix import PackedMatrix, Parts, map_matrices
from opdeck.quantization.packings.registry import PACKINGS

from .gptq import compensated, plan_compensation
from .scale_search import TOP, with_offsets, with_zero_points

# Weights are taken this many at a time: the work stays in cache, and needs no second float copy.
_CHUNK = 1 << 17
_COMPENSATED_ROWS = 256 * TILE


def choose_layout(out_features: int, in_features: int, bits: int, group_size: int | None) -> Layout:
    if bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits!r}")
    if out_features < 1 or in_features < 1:
        raise ValueError(f"a weight of shape {[out_features, in_features]} has nothing to quantize")
    if group_size is None:
        group_size = in_features if bits == 8 else BLOCK
    if not isinstance(group_size, int) or group_size < 1:
        raise ValueError(f"group_size must be a positive integer or None, not {group_size!r}")
    return Layout(out_features, in_features, bits, min(group_size, in_features))


def quantize_matrices(
    values: Tensor,
    layout: Layout,
    packing: str,
    moments: Tensor | None = None,
    zero_points: bool = False,
) -> PackedMatrix:
    """A float matrix, or a stack of them, in that packing.

    `moments` tell of the layer's inputs: their mean squares, or the whole of `x.T @ x`. With
    `zero_points`, one of each int4 group's codes stands for exactly zero.
    """

    def quantize(matrix: Tensor) -> Parts:
        return _quantize(matrix, layout, packing, moments, zero_points)

    parts = map_matrices(quantize, [values], is_stack=values.dim() == 3)
    return PackedMatrix(parts, packing, layout)


def _quantize(
    weight: Tensor, layout: Layout, packing: str, moments: Tensor | None, zero_points: bool
) -> Parts:
    if weight.is_meta:
        return (weight.new_empty(layout.shape, dtype=torch.uint8),)
    plan = plan_compensation(moments) if moments is not None and moments.dim() == 2 else None
    importance = _importance(moments, weight)
    budget = _CHUNK if weight.is_cpu else 256 * _CHUNK
    step, pieces = max(1, budget // (TILE * layout.in_features)) * TILE, []
    # Compensating takes a few calls for each column, however many rows they serve.
    for rows in weight.detach().split(max(step, _COMPENSATED_ROWS) if plan else step):
        rows = rows.float().contiguous()
        if not torch.stack(rows.aminmax()).isfinite().all():
            raise ValueError("the weight holds a NaN or an infinity")
        if layout.bits == 8:
            codes = _fit_int8(rows, layout.group_size)
        else:
            search = with_zero_points if zero_points else with_offsets
            codes = _fit_int4(rows, layout.group_size, importance, step, search)
        codes = compensated(rows, codes, layout.group_size, plan) if plan else codes
        pieces.append(PACKINGS[packing].pack(codes, layout))
    return tuple(map(torch.cat, zip(*pieces, strict=True)))


def _importance(moments: Tensor | None, weight: Tensor) -> Tensor:
    """A weight for each column. None is zero, since an estimate may be wrong."""
    if moments is None:
        return weight.new_ones(weight.shape[1], dtype=torch.float32)
    energy = moments.diagonal() if moments.dim() == 2 else moments
    return (energy / energy.median()).nan_to_num(1.0).clamp(0.05, 1e6)


def _fit_int8(rows: Tensor, group_size: int) -> Codes:
    codes, scale, _ = operators.quantize(rows, None, 8, group_size, True)
    return Codes(codes.to(torch.int8), scale, None)


def _fit_int4(
    rows: Tensor,
    group_size: int,
    importance: Tensor,
    step: int,
    search: Callable[[Tensor, Tensor], Tensor],
) -> Codes:
    def in_groups(x: Tensor) -> list[Tensor]:
        whole = x.shape[1] - x.shape[1] % group_size
        parts = (x[:, :whole].unflatten(1, (-1, group_size)), x[:, None, whole:])
        return [part for part in parts if part.numel()]

    weights = in_groups(importance[None])
    grids = [torch.cat([*map(search, in_groups(x), weights)], 1) for x in rows.split(step)]
    # Codes are rounded against the scale and offset as they will be stored.
    scale, offset = torch.cat(grids).bfloat16().unbind(-1)
    codes = quantizer.reference.round_to_codes(rows, scale, offset, None, group_size, 0, TOP)
    return Codes(codes.to(torch.uint8), scale, offset)
