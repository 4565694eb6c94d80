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


class Reader(NamedTuple):
    """What computes with a matrix's parts."""

    linear: Callable[..., Tensor]  # (x, *parts, bias, *layout)
    rows: Callable[..., Tensor]  # (*parts, indices, dtype, *layout)
    linears: Callable[..., Tensor] | None = None  # `linear` with lists, up to out_features
    experts: Callable[..., Tensor] | None = None  # (x, *parts, choices, *layout)


class Packing(NamedTuple):
    """A matrix is stored as some tensors, its `parts`. Runs of 16 rows join along dimension 0."""

    holds: Callable[[Codes, Layout], bool]  # without loss; it looks at dtypes, not at values
    pack: Callable[[Codes, Layout], tuple[Tensor, ...]]
    unpack: Callable[..., Codes]  # (*parts, layout)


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


def _read_prepared(codes: Tensor, grid: Tensor, numbers: Tensor, *args: Any) -> Tensor:
    return rows.read_prepared(codes, grid, *args)


def _reordered(reader: Reader) -> Reader:
    """For a matrix with one more part: its column i is the whole matrix's column `order[i]`."""

    def linear(x: Tensor, *args: Any) -> Tensor:
        *parts, order, bias = args[:-4]
        product_of(x, *args[-4:-2])
        return reader.linear(x.index_select(-1, order), *parts, bias, *args[-4:])

    def read(*args: Any) -> Tensor:
        *parts, order = args[:-6]
        return reader.rows(*parts, *args[-6:]).index_select(-1, order.argsort())

    return Reader(linear, read)


# Those that a device may choose. The others are made from these, in matrix.py.
PACKINGS = {
    "tiles": Packing(
        _layout.fits_tiles,
        lambda codes, layout: (_layout.to_tiles(codes, layout),),
        _layout.from_tiles,
    ),
    "planes": Packing(_layout.fits_tiles, planes.to_planes, planes.from_planes),
    "rows": Packing(lambda codes, layout: True, rows.pack, rows.unpack),
}
READERS = {
    "tiles": Reader(
        operators.quantized_linear,
        operators.weight_rows,
        operators.quantized_linears,
        operators.expert_linear,
    ),
    "planes": Reader(
        operators.planar_linear,
        operators.planar_rows,
        operators.planar_linears,
        operators.planar_experts,
    ),
    "rows": Reader(operators.linear_on_rows, rows.read),
    "prepared": Reader(operators.prepared_linear, _read_prepared),
}
# For groups that are not runs of columns (GPTQ's act-order).
READERS["reordered"] = _reordered(READERS["tiles"])
READERS["prepared, reordered"] = _reordered(READERS["prepared"])
