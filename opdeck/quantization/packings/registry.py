"""The ways to store a quantized matrix, and which of them a device takes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdeck.op_builder.contract.target import target_for
from opdeck.op_builder.selection.packing import weight_packing
from opdeck.ops.linear import layout as _layout
from opdeck.ops.linear import operators, planes, rows
from opdeck.ops.linear.checks import product_of
from opdeck.ops.linear.layout import Codes, Layout


class Packing(NamedTuple):
    """A matrix is stored as some tensors, its `parts`. Runs of 16 rows join along dimension 0."""

    holds: Callable[[Codes, Layout], bool]  # without loss; it looks at dtypes, not at values
    pack: Callable[[Codes, Layout], tuple[Tensor, ...]]
    unpack: Callable[..., Codes]  # (*parts, layout)
    linear: Callable[..., Tensor]  # (x, *parts, bias, *layout)
    rows: Callable[..., Tensor]  # (*parts, indices, dtype, *layout)
    linears: Callable[..., Tensor] | None = None  # `linear` with lists, up to out_features
    experts: Callable[..., Tensor] | None = None  # (x, *parts, choices, *layout)


def packing_for(device: torch.device, layout: Layout) -> str:
    """The backend's choice, or else the one that its best kernel reads."""
    if device.type == "meta":
        return "tiles"
    name = weight_packing(operators.LinearBuilder(target_for(device.type)))
    return "tiles" if name == "planes" and not planes.takes(layout) else name


def pack(
    codes: Codes, layout: Layout, device: torch.device, name: str = ""
) -> tuple[tuple[Tensor, ...], str]:
    """The codes on `device`, in the named packing or its own, if that holds them."""
    codes = Codes(*(part if part is None else part.to(device) for part in codes))  # type: ignore[arg-type]
    name = name or packing_for(device, layout)
    name = name if PACKINGS[name].holds(codes, layout) else "rows"
    return PACKINGS[name].pack(codes, layout), name


def _multiply_reordered(
    x: Tensor, weight: Tensor, order: Tensor, bias: Tensor | None, *layout: int
) -> Tensor:
    product_of(x, *layout[:2])
    return operators.quantized_linear(x.index_select(-1, order), weight, bias, *layout)


def _read_reordered(weight: Tensor, order: Tensor, *args: Any) -> Tensor:
    return operators.weight_rows(weight, *args).index_select(-1, order.argsort())


# Tiles whose column i is the matrix's column `order[i]`, for groups that are not runs of columns
# (GPTQ's act-order). No device chooses it, and its codes are in the tiles' order.
REORDERED = Packing(
    _layout.fits_tiles,
    lambda codes, layout: (_layout.to_tiles(codes, layout),),
    lambda weight, order, layout: _layout.from_tiles(weight, layout),
    _multiply_reordered,
    _read_reordered,
)

PACKINGS = {
    "tiles": Packing(
        _layout.fits_tiles,
        lambda codes, layout: (_layout.to_tiles(codes, layout),),
        _layout.from_tiles,
        operators.quantized_linear,
        operators.weight_rows,
        operators.quantized_linears,
        operators.expert_linear,
    ),
    "planes": Packing(
        _layout.fits_tiles,
        planes.to_planes,
        planes.from_planes,
        operators.planar_linear,
        operators.planar_rows,
        operators.planar_linears,
        operators.planar_experts,
    ),
    "rows": Packing(
        lambda codes, layout: True, rows.pack, rows.unpack, operators.linear_on_rows, rows.read
    ),
}
READERS = {**PACKINGS, "reordered": REORDERED}
