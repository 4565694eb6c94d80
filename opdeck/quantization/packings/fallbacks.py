"""Fallback packings, which hold a compact matrix on a device that has no kernel for its scheme.

The codes are widened into a packing that the device does read, the container, as in "signed,
float16 as tiles". The parts are the container's, then the `scales` and `units` that give the
original bytes back (see ops/linear/widened.py), then any `order` or `divisor`.

This happens unless the kernel for the device's own packing also has `compact_device_linear`, or
`compact_linear` on the CPU. A backend's kernels for tiles or planes then get these weights:

- 4-bit codes become int4 with fp32 scales and offsets. The exceptions are a table's codes, and
  signed codes with fp32 scales.
- Those two, and all wider codes without offsets, become int8.
- Codes of 5 to 8 bits with offsets or zero points become an int4 matrix of twice the width: the low
  four bits of every code, and then the high bits. The input is concatenated with itself.

Tiles pad a group of 16 values to 32. Planes cannot hold such groups, so that matrix is "prepared"
for torch's own operators, as every compact matrix is on a device whose packing is "rows".
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.devices import is_eager
from opdeck.op_builder.contract.target import target_for
from opdeck.op_builder.selection.packing import reads_compact, weight_packing
from opdeck.ops.linear import operators, widened
from opdeck.ops.linear.checks import product_of
from opdeck.ops.linear.packings import planes
from opdeck.ops.linear.packings.compact import lookups_for
from opdeck.ops.linear.packings.layout import Codes, Layout
from opdeck.ops.linear.packings.packed_products import Form
from opdeck.ops.linear.packings.schemes import SCHEMES, TABLES, Levels, Scales, Scheme

from .registry import COMPACT, PACKINGS, READERS, WITH_COLUMNS, Parts, Reader, with_column_part


class Fallback(NamedTuple):
    compact: str  # the packing of the original matrix
    container: str  # "tiles" or "planes" for a backend's kernels, "prepared" for torch's

    @property
    def packing(self) -> str:
        return f"{self.compact} as {self.container}"

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[WITH_COLUMNS[self.compact][0] if self.column_parts else self.compact]

    @property
    def column_parts(self) -> tuple[str, ...]:
        return WITH_COLUMNS[self.compact][1:] if self.compact in WITH_COLUMNS else ()

    def pack(self, parts: Parts, form: Form | None, dtype: torch.dtype, layout: Layout) -> Parts:
        def pack(weight: Tensor) -> Parts:
            if self.container == "prepared":
                return widened.prepare(weight, form, dtype, layout, self.scheme)
            fields, *numbers = widened.split(weight, layout, self.scheme)
            codes, wide = self._codes(fields, numbers, layout), self.container_layout(layout)
            return *PACKINGS[self.container].pack(codes, wide), *numbers

        if self.scheme.levels in TABLES:  # made now, as the first product may be in a graph capture
            lookups_for(self.scheme.levels, parts[0])
        return *_eagerly(pack, parts[:1]), *parts[1:]

    def unpack(self, parts: Parts, layout: Layout) -> Parts:
        """Undoes `pack`."""

        def unpack(*parts: Tensor) -> Parts:
            fields = self._fields_in(parts, layout, None)
            return [widened.join(fields, parts[-2], parts[-1], layout, self.scheme)]

        count = len(parts) - len(self.column_parts)
        return *_eagerly(unpack, parts[:count]), *parts[count:]

    def reader(self) -> Reader:
        if self.column_parts:
            inner = Fallback(self.scheme.packing, self.container).reader()
            return with_column_part(inner, *self.column_parts)
        levels, scales = map(int, self.scheme)

        def read_exactly(*args: Any) -> Tensor:
            parts, (indices, dtype), layout = args[:-6], args[-6:-4], Layout(*args[-4:])

            def fields(rows: Tensor) -> Tensor:
                return self._fields_in(parts, layout, rows)

            return widened.read(fields, parts[-2], parts[-1], indices, dtype, layout, self.scheme)

        if self.container == "prepared":
            return Reader(
                lambda *args: operators.widened_linear(*args, levels, scales), read_exactly
            )
        own = READERS[self.container]

        def through(operator: Callable[..., Tensor] | None) -> Callable[..., Tensor]:
            assert operator is not None  # tiles and planes have every operator

            def product(x: Tensor, *args: Any) -> Tensor:
                layout = Layout(*args[-4:])
                if self._is_doubled(layout):
                    product_of(x, *layout[:2])
                    x = torch.cat([_whole_groups(x, layout)] * 2, -1)
                return operator(x, *args[:-7], args[-5], *self.container_layout(layout))

            return product

        def read(*args: Any) -> Tensor:
            if self._is_doubled(layout := Layout(*args[-4:])):
                return read_exactly(*args)
            return own.rows(*args[:-8], *args[-6:-4], *self.container_layout(layout))

        # `linears` needs no wrapper, since a graph pass merges the container's own operator calls.
        return Reader(through(own.linear), read, own.linears, through(own.experts))

    def _is_doubled(self, layout: Layout) -> bool:
        """Whether the codes are split into two int4 matrices, since only those have offsets."""
        return self.scheme.has_offset and layout.bits > 4

    def container_layout(self, layout: Layout) -> Layout:
        """The layout of the widened codes.

        Signed codes with fp32 scales become int8, since an int4 offset would round their values.
        """
        if self._is_doubled(layout):
            return layout._replace(in_features=2 * layout.groups * layout.group_size, bits=4)
        is_signed = self.scheme.levels is Levels.SIGNED and self.scheme.scales is not Scales.FLOAT32
        is_int4 = layout.bits == 4 and (is_signed or self.scheme.has_offset)
        return layout if is_int4 else layout._replace(bits=8)

    def _codes(self, fields: Tensor, numbers: Parts, layout: Layout) -> Codes:
        bits = self.container_layout(layout).bits
        grid = widened.wide_grid(numbers[0], numbers[1], layout, self.scheme, bits)
        if bits == 8:
            return Codes.on_grid(widened.to_int8(fields, layout, self.scheme), grid)
        if not self._is_doubled(layout):
            return Codes.on_grid(fields, grid)
        fields, (scale, offset) = _whole_groups(fields, layout), grid.unbind(-1)
        halves = ((fields & 15, fields >> 4), (scale, 16 * scale), (offset, offset * 0))
        values, scale, offset = (torch.cat(pair, 1) for pair in halves)
        return Codes(values, scale, offset)

    def _fields_in(self, parts: Parts, layout: Layout, rows: Tensor | None) -> Tensor:
        if self.container == "prepared":
            return widened.prepared_fields(parts[0], layout, self.scheme, rows)
        wide = self.container_layout(layout)
        values = PACKINGS[self.container].unpack(*parts[:-2], wide, rows).values
        if wide.bits == 8:
            return widened.from_int8(values, layout, self.scheme)
        if not self._is_doubled(layout):
            return values
        low, high = values.unflatten(1, (2, -1)).unbind(1)
        return (low | high << 4)[:, : layout.in_features]


_ALL = [
    Fallback(name, container) for name in COMPACT for container in ("tiles", "planes", "prepared")
]
FALLBACKS = {fallback.packing: fallback for fallback in _ALL}
READERS.update({fallback.packing: fallback.reader() for fallback in _ALL})


def fallback_on(device: torch.device, layout: Layout, compact: str) -> Fallback | None:
    """The fallback that `device` needs for a compact packing, or None if it has a kernel for it."""
    if reads_compact(linear := operators.LinearBuilder(target_for(device.type))):
        return None
    fallback = Fallback(compact, weight_packing(linear))
    lacks_planes = fallback.container == "planes" and not planes.takes(
        fallback.container_layout(layout)
    )
    return (
        Fallback(compact, "prepared") if fallback.container == "rows" or lacks_planes else fallback
    )


def _whole_groups(rows: Tensor, layout: Layout) -> Tensor:
    spare = -layout.in_features % layout.group_size
    return F.pad(rows, (0, spare)) if spare else rows


def _eagerly(function: Callable[..., Parts], parts: Parts) -> Parts:
    """Run `function` on the CPU if the parts are on a lazy device.

    Such a device would compile a program for each shape, and cannot view bytes as floats.
    """
    device = parts[0].device
    if device.type == "cpu" or is_eager(device.type):
        return function(*parts)
    return [part.to(device) for part in function(*(part.cpu() for part in parts))]
