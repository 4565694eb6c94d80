"""The tables of packings: how each is packed and unpacked, and which operators read it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdeck.op_builder.contract.target import target_for
from opdeck.op_builder.selection.packing import weight_packing
from opdeck.ops.linear import operators, rows
from opdeck.ops.linear.checks import product_of
from opdeck.ops.linear.packings import compact, planes
from opdeck.ops.linear.packings.layout import Codes, Layout, fits_tiles, from_tiles, to_tiles
from opdeck.ops.linear.packings.schemes import SCHEMES, Scheme

Parts = Sequence[Tensor]  # the tensors that store one matrix, or a stack of matrices


class Reader(NamedTuple):
    """The operators that compute on a packing's parts."""

    linear: Callable[..., Tensor]  # (x, *parts, bias, *layout)
    rows: Callable[..., Tensor]  # (*parts, indices, dtype, *layout)
    linears: Callable[..., Tensor] | None = None  # several `linear`s that share an input
    experts: Callable[..., Tensor] | None = None  # (x, *parts, choices, *layout)


class Packing(NamedTuple):
    """How codes become parts, and back. Parts of whole 16-row tiles join along dimension 0."""

    holds: Callable[[Codes, Layout], bool]  # losslessly, judged by dtypes and not by values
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
    """Pack codes on `device`, and return the parts with the packing's name.

    That is `name` or else the device's own packing, or "rows" if it cannot hold these codes.
    """
    codes = Codes(*(part if part is None else part.to(device) for part in codes))  # type: ignore[arg-type]
    name = name or packing_for(device, layout)
    name = name if PACKINGS[name].holds(codes, layout) else "rows"
    return PACKINGS[name].pack(codes, layout), name


def _read_prepared(codes: Tensor, grid: Tensor, numbers: Tensor, *args: Any) -> Tensor:
    return rows.read_prepared(codes, grid, *args)


def _reordered(reader: Reader) -> Reader:
    """A reader for one more part, `order`: column i of the codes is column `order[i]`."""

    def linear(x: Tensor, *args: Any) -> Tensor:
        *parts, order, bias = args[:-4]
        product_of(x, *args[-4:-2])
        return reader.linear(x.index_select(-1, order), *parts, bias, *args[-4:])

    def read(*args: Any) -> Tensor:
        *parts, order = args[:-6]
        return reader.rows(*parts, *args[-6:]).index_select(-1, order.argsort())

    return Reader(linear, read)


def _divided(reader: Reader) -> Reader:
    """For a matrix with one more part, by which each of its columns is divided."""

    def linear(x: Tensor, *args: Any) -> Tensor:
        *parts, divisor, bias = args[:-4]
        product_of(x, *args[-4:-2])
        return reader.linear((x / divisor).to(x.dtype), *parts, bias, *args[-4:])

    def read(*args: Any) -> Tensor:
        *parts, divisor, indices, dtype = args[:-4]
        return (reader.rows(*parts, indices, torch.float32, *args[-4:]) / divisor).to(dtype)

    return Reader(linear, read)


def _compact_packing(scheme: Scheme) -> Packing:
    def holds(codes: Codes, layout: Layout) -> bool:
        has_units = not scheme.units or codes.units is not None
        is_alike = has_units and scheme.has_offset == (codes.offset is not None)
        return is_alike and not compact.obstacle(layout, scheme)

    def pack(codes: Codes, layout: Layout) -> tuple[Tensor, ...]:
        return (compact.to_compact(codes, layout, scheme),)

    return Packing(holds, pack, partial(compact.from_compact, scheme=scheme))


def _compact_reader(scheme: Scheme) -> Reader:
    levels, scales = map(int, scheme)

    def linear(x: Tensor, weight: Tensor, *args: Any) -> Tensor:
        product = operators.compact_linear if weight.is_cpu else operators.compact_device_linear
        return product(x, weight, *args, levels, scales)

    def linears(x: Tensor, weights: list[Tensor], *args: Any) -> Tensor:
        product = operators.compact_linears if x.is_cpu else operators.compact_device_linears
        formats = ([each] * len(weights) for each in (*args[-2:], levels, scales))
        return product(x, weights, *args[:-2], *formats)

    def experts(x: Tensor, weight: Tensor, *args: Any) -> Tensor:
        product = operators.compact_experts if weight.is_cpu else operators.compact_device_experts
        return product(x, weight, *args, levels, scales)

    return Reader(
        linear, lambda *args: operators.compact_rows(*args, levels, scales), linears, experts
    )


# A device chooses among the first three, and a weight keeps a compact one wherever it goes. The
# others are made from these, in matrix.py and fallbacks.py.
PACKINGS = {
    "tiles": Packing(
        fits_tiles,
        lambda codes, layout: (to_tiles(codes, layout),),
        from_tiles,
    ),
    "planes": Packing(fits_tiles, planes.to_planes, planes.from_planes),
    "rows": Packing(lambda codes, layout: True, rows.pack, rows.unpack),
    **{name: _compact_packing(scheme) for name, scheme in SCHEMES.items()},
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
    **{name: _compact_reader(scheme) for name, scheme in SCHEMES.items()},
}
# For groups that are not runs of columns (GPTQ's act-order).
READERS["reordered"] = _reordered(READERS["tiles"])
READERS["prepared, reordered"] = _reordered(READERS["prepared"])

# The compact packings with one more part, which has a number for each column. Each maps to the
# packing without it, and to the part's name. The divisors are AWQ's `act.scales`.
WITH_COLUMNS = {
    f"{name}, {kind}": (name, part)
    for name in SCHEMES
    for kind, part in (("reordered", "order"), ("divided", "divisor"))
}


def with_column_part(reader: Reader, part: str) -> Reader:
    return (_reordered if part == "order" else _divided)(reader)


READERS |= {
    name: with_column_part(READERS[inner], part) for name, (inner, part) in WITH_COLUMNS.items()
}
COMPACT = frozenset({*SCHEMES, *WITH_COLUMNS})
