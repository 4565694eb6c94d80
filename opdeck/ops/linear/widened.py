"""A compact matrix for a device that has no kernel for it, in codes that others can multiply.

Its codes become int4 with offsets, or int8: quantization/packings/fallbacks.py says which. Beside
them it keeps its numbers as they were stored:

- `grid` is `[rows, groups, 1 or 2]`: each scale, and then any offset, or zero point less 128.
  Multiples are int8, and so is a power, as its exponent.
- `units` is fp16 `[rows, runs of 256 columns, 1 or 2]`. Where a scheme has none, each row has a 1.

So nothing is lost, except that FP4's negative zero turns into zero in int8.

For torch's own operators, the codes and `numbers` are prepared as rows.py says. A table's codes
stay in 4 bits unless a packed product takes them.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from opdeck._utils.bits import bit_cast
from opdeck.ops.quantizer import reference as quantizer

from . import reference, rows
from .packings import compact, packed_products
from .packings.layout import Codes, Layout
from .packings.packed_products import Form
from .packings.schemes import NUMBERED, TABLES, Levels, Scales, Scheme

_BYTE_MIDDLE = 128


def split(weight: Tensor, layout: Layout, scheme: Scheme) -> tuple[Tensor, Tensor, Tensor]:
    """The fields, the grid and the units of compact tiles."""
    fields, numbers, halves = compact.sections_of(weight, layout, None, scheme)
    dtype = compact.FLOAT_TYPES.get(scheme.scales, torch.int8)
    if scheme.scales is Scales.POWERS:
        numbers[0] = numbers[0] ^ _BYTE_MIDDLE
    if scheme.levels is Levels.ZERO_POINTS:
        zero = (numbers.pop().short() - _BYTE_MIDDLE).to(dtype)
        numbers.append(compact.bytes_of(zero[..., 0]))
    grid = bit_cast(torch.cat(numbers, -1).contiguous(), dtype)
    if halves is None:
        return fields, grid, grid.new_ones(len(grid), 1, 1, dtype=torch.float16)
    units = bit_cast(halves.flatten(1).contiguous(), torch.float16)
    return fields, grid, units.view(len(units), -1, scheme.units)


def join(fields: Tensor, grid: Tensor, units: Tensor, layout: Layout, scheme: Scheme) -> Tensor:
    """Undoes `split`."""
    numbers = [compact.bytes_of(each) for each in grid.unbind(-1)]
    if scheme.scales is Scales.POWERS:
        numbers[0] = numbers[0] ^ _BYTE_MIDDLE
    if scheme.levels is Levels.ZERO_POINTS:
        numbers[1] = (grid[..., 1:].short() + _BYTE_MIDDLE).to(torch.uint8)
    halves = compact.bytes_of(units.flatten(1)) if scheme.units else None
    return compact.join_sections(fields, numbers, halves, layout, scheme)


def exact_grid(
    grid: Tensor, units: Tensor, layout: Layout, scheme: Scheme
) -> tuple[Tensor, Tensor | None]:
    """Each group's fp32 scale and offset, of a matrix or a stack."""
    scale, *others = grid.float().unbind(-1)
    if scheme.scales is Scales.POWERS:
        scale = compact.power_of_two(grid[..., 0].int())
    if scheme.units:
        own_units = compact.for_groups(units.float().movedim(-1, 0), layout)
        scale = scale * own_units[0]
    if scheme.levels is Levels.ZERO_POINTS:
        return scale, (-_BYTE_MIDDLE - others[0]) * scale
    if scheme.levels is Levels.OFFSETS:
        return scale, others[0] * own_units[1] if scheme.units else others[0]
    return scale, None


def wide_grid(grid: Tensor, units: Tensor, layout: Layout, scheme: Scheme, bits: int) -> Tensor:
    """`[..., groups, 1 or 2]`, for codes that are widened to so many bits."""
    scale, offset = exact_grid(grid, units, layout, scheme)
    if offset is not None:
        return torch.stack([scale, offset if bits == 4 else offset + _middle(layout) * scale], -1)
    if bits == 4 and scheme.levels not in TABLES:
        return torch.stack([scale, -_middle(layout) * scale], -1)
    return scale[..., None]


def to_int8(fields: Tensor, layout: Layout, scheme: Scheme) -> Tensor:
    """They lie around zero, so that a rounded scale and offset do least harm."""
    if scheme.levels in TABLES:
        return compact.values_of(fields, layout.bits, scheme)
    return (fields.short() - _middle(layout)).to(torch.int8)


def from_int8(codes: Tensor, layout: Layout, scheme: Scheme) -> Tensor:
    if scheme.levels in TABLES:
        return compact.fields_of(codes, layout.bits, scheme)
    return (codes.short() + _middle(layout)).to(torch.uint8)


def read(
    fields_of: Callable[[Tensor], Tensor],
    grid: Tensor,
    units: Tensor,
    indices: Tensor,
    dtype: torch.dtype,
    layout: Layout,
    scheme: Scheme,
) -> Tensor:
    """The exact values of some rows, given a function from row numbers to their fields."""

    def unpack(_: Layout, chosen: Tensor) -> Codes:
        values = compact.values_of(fields_of(chosen), layout.bits, scheme)
        return Codes(values, *exact_grid(grid[chosen], units[chosen], layout, scheme))

    return reference.read(unpack, indices, dtype, layout)


def _middle(layout: Layout) -> int:
    return 2 ** (layout.bits - 1)


# Prepared for torch's own operators. `format` is a layout and then a scheme's two numbers.


def form_for(
    layout: Layout, scheme: Scheme, device: torch.device, dtype: torch.dtype
) -> Form | None:
    if layout.in_features % layout.group_size:
        return None
    wide = _for_product(layout, scheme)
    return packed_products.form_for(wide, device, dtype, has_offset=scheme.has_offset)


def prepare(
    weight: Tensor, form: Form | None, dtype: torch.dtype, layout: Layout, scheme: Scheme
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The codes, the numbers, the grid and the units, from compact tiles."""
    fields, grid, units = split(weight, layout, scheme)
    wide = _for_product(layout, scheme) if form or layout.bits > 4 else layout
    codes = quantizer.pack(fields, 4) if wide.bits == 4 else to_int8(fields, layout, scheme)
    exact = wide_grid(grid, units, layout, scheme, wide.bits)
    if form is None:
        return codes.contiguous(), exact.to(dtype, copy=True).contiguous(), grid, units
    return *packed_products.pack(codes.to(torch.uint8), exact, form, dtype, wide), grid, units


def prepared_fields(
    codes: Tensor, layout: Layout, scheme: Scheme, chosen: Tensor | None = None
) -> Tensor:
    """Of all rows, or of those with these numbers."""
    wide = _layout_of(codes, layout, scheme)
    if codes.dtype is torch.int8:
        values = codes[: layout.out_features] if chosen is None else codes[chosen]
        return from_int8(values, layout, scheme)
    octets = packed_products.bytes_of(codes, wide, chosen)
    if wide.bits == 4:
        return packed_products.nibbles_of(octets)[:, : layout.in_features]
    return from_int8(quantizer.unpack(octets, 8, layout.in_features, True), layout, scheme)


def read_prepared(
    codes: Tensor, grid: Tensor, units: Tensor, indices: Tensor, dtype: torch.dtype, *format: int
) -> Tensor:
    described = _described(format)
    fields_of = partial(prepared_fields, codes, *described)
    return read(fields_of, grid, units, indices, dtype, *described)


def linear(
    x: Tensor,
    codes: Tensor,
    numbers: Tensor,
    grid: Tensor,
    units: Tensor,
    bias: Tensor | None,
    *format: int,
) -> Tensor:
    layout, scheme = _described(format)
    wide = _for_product(layout, scheme)
    if rows.has_product(grid, numbers) and rows.suits_product(
        x, codes, numbers, wide, partial(form_for, layout, scheme)
    ):
        return rows.by_product(x, codes, numbers, bias, wide)
    return unpacking_linear(x, codes, numbers, grid, units, bias, *format).contiguous()


def unpacking_linear(
    x: Tensor,
    codes: Tensor,
    numbers: Tensor,
    grid: Tensor,
    units: Tensor,
    bias: Tensor | None,
    *format: int,
) -> Tensor:
    layout, scheme = _described(format)
    wide = _layout_of(codes, layout, scheme)
    if numbers.dtype is not x.dtype or rows.has_product(grid, numbers):
        numbers = wide_grid(grid, units, layout, scheme, wide.bits)
    weight = packed_products.unpacked_bytes(codes, wide)
    floats = partial(_to_floats, scheme)
    return rows.unpacking_linear(x, weight, numbers.detach(), bias, wide, floats)


def floats_of_experts(
    codes: Tensor,
    numbers: Tensor,
    grid: Tensor,
    units: Tensor,
    chosen: Tensor,
    dtype: torch.dtype,
    layout: Layout,
    scheme: Scheme,
) -> Tensor:
    """Of a stack's matrices with these numbers, to within `dtype`'s rounding."""
    wide = _layout_of(codes, layout, scheme, stacked=True)
    if numbers.dtype is not dtype or rows.has_product(grid, numbers):
        grid, units = grid.index_select(0, chosen), units.index_select(0, chosen)
        numbers = wide_grid(grid, units, layout, scheme, wide.bits)
    else:
        numbers = numbers.index_select(0, chosen)
    weight = packed_products.bytes_of_stack(codes.index_select(0, chosen), wide)
    return _to_floats(scheme, weight, numbers, dtype, wide)


def _to_floats(
    scheme: Scheme, weight: Tensor, grid: Tensor, dtype: torch.dtype, layout: Layout
) -> Tensor:
    if layout.bits == 8:
        return rows.on_grid(rows.signed(weight), grid, dtype, layout)
    if scheme.levels not in TABLES:
        return rows.to_floats(weight, grid, dtype, layout)
    levels = compact.look_up(compact.lookups_for(scheme.levels, weight).pairs, weight)
    return rows.on_grid(levels.flatten(-2)[..., : layout.in_features], grid, dtype, layout)


def _described(format: tuple[int, ...]) -> tuple[Layout, Scheme]:
    return Layout(*format[:4]), NUMBERED[format[4], format[5]]


def _for_product(layout: Layout, scheme: Scheme) -> Layout:
    return layout if layout.bits == 4 and scheme.levels not in TABLES else layout._replace(bits=8)


def _layout_of(codes: Tensor, layout: Layout, scheme: Scheme, stacked: bool = False) -> Layout:
    """With the bits that prepared codes have."""
    is_narrow = codes.dim() == 2 + stacked and codes.shape[-1] == -(-layout.in_features // 2)
    return layout if is_narrow and codes.dtype is torch.uint8 else _for_product(layout, scheme)
