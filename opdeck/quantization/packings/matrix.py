"""A packed matrix as plain data, without the tensor subclass around it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck._utils.tensors import has_values
from opdeck.ops.linear import rows, widened
from opdeck.ops.linear.packings import compact, packed_products
from opdeck.ops.linear.packings.layout import TILED_SCHEMES, Codes, Layout, from_tiles, to_tiles
from opdeck.ops.linear.packings.schemes import SCHEMES, Scheme

from .fallbacks import FALLBACKS, fallback_on
from .registry import COMPACT, PACKINGS, READERS, WITH_COLUMNS, Parts, pack, packing_for

FLOAT = "float"  # not a packing of codes: the one part has the values themselves
PREPARED = ("prepared", "prepared, reordered")


class PackedMatrix(NamedTuple):
    """A matrix, or a stack of them if each part has one more leading dimension."""

    parts: Parts
    packing: str
    layout: Layout

    @classmethod
    def from_codes(
        cls, codes: Codes, layout: Layout, order: Tensor | None = None
    ) -> "PackedMatrix":
        """`order` gives the matrix's column for each column of the codes."""
        if order is None:
            return cls(*pack(codes, layout, codes.values.device), layout)
        return cls([to_tiles(codes, layout), order], "reordered", layout)

    @classmethod
    def in_scheme(cls, codes: Codes, layout: Layout, scheme: Scheme) -> "PackedMatrix":
        """In that scheme's compact packing, in which the codes must be exact."""
        if not PACKINGS[scheme.packing].holds(codes, layout):
            cause = compact.obstacle(layout, scheme) or "they differ in their offsets or units"
            raise ValueError(f"the packing {scheme.packing!r} cannot hold these codes: {cause}")
        return cls([compact.to_compact(codes, layout, scheme)], scheme.packing, layout)

    @classmethod
    def zeros(cls, layout: Layout, device: torch.device, stack: Sequence[int]) -> "PackedMatrix":
        made_on = device if device.type == "meta" else "cpu"
        tiles = torch.zeros(*stack, *layout.shape, dtype=torch.uint8, device=made_on)
        return cls([tiles], "tiles", layout).to(device)

    @property
    def stack(self) -> tuple[int, ...]:
        """`(count,)` for a stack, and empty for one matrix."""
        if self.packing in PREPARED:
            return tuple(self.parts[1].shape[:-3])
        if fallback := FALLBACKS.get(self.packing):  # read from the shape of its units
            return tuple(self.parts[-1 - len(fallback.column_parts)].shape[:-3])
        is_flat = self.packing in ("rows", FLOAT) or self.packing in COMPACT
        return tuple(self.parts[0].shape[: -2 if is_flat else -3])

    @property
    def shape(self) -> tuple[int, ...]:
        if self.packing == FLOAT:
            return tuple(self.parts[0].shape)
        return *self.stack, self.layout.out_features, self.layout.in_features

    @property
    def device(self) -> torch.device:
        return self.parts[0].device

    @property
    def compact_packing(self) -> str | None:
        """The compact packing that `unprepared` gives, or None if the matrix is not compact."""
        if self.packing in FALLBACKS:
            return FALLBACKS[self.packing].compact
        return self.packing if self.packing in COMPACT else None

    def codes(self) -> tuple[Codes, Tensor | None]:
        """One matrix's codes, and their order as `from_codes` takes it."""
        parts, packing, layout = self.unprepared()
        if packing == "reordered":
            return from_tiles(parts[0], layout), parts[1]
        if packing.endswith("divided"):
            raise ValueError("the codes of a divided matrix do not give its values")
        if packing in WITH_COLUMNS:
            return self.without_columns().codes()[0], parts[1]
        return PACKINGS[packing].unpack(*parts, layout), None

    def with_columns(self, part: str, numbers: Tensor) -> "PackedMatrix":
        """Add an "order" or a "divisor" for the columns of a compact matrix."""
        name = next(name for name, made in WITH_COLUMNS.items() if made == (self.packing, part))
        return PackedMatrix([*self.parts, numbers], name, self.layout)

    def without_columns(self) -> "PackedMatrix":
        """Undoes `with_columns`, if it has been done."""
        if self.packing not in WITH_COLUMNS:
            return self
        return PackedMatrix(self.parts[:-1], WITH_COLUMNS[self.packing][0], self.layout)

    def pick(self, key: int | slice) -> "PackedMatrix":
        """Index a stack. The result shares its memory."""
        return self._replace(parts=[part[key] for part in self.parts])

    def rows(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        return READERS[self.packing].rows(*self.parts, indices, dtype, *self.layout)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if self.packing == FLOAT:
            return self.parts[0].to(dtype)
        read = READERS[self.packing].rows
        every_row = torch.arange(self.layout.out_features, device=self.device)
        return self.map(lambda *parts: [read(*parts, every_row, dtype, *self.layout)])[0]

    def map(self, function: Callable[..., Parts]) -> Parts:
        """Call `function` on each matrix's parts, and stack the results if this is a stack."""
        return map_matrices(function, self.parts, is_stack=bool(self.stack))

    def to(self, device: torch.device, packing: str = "") -> "PackedMatrix":
        """Move to `device`, in `packing` or else the device's own. Unchanged parts are shared."""
        if self.packing in PREPARED or self.packing in FALLBACKS:
            return self.unprepared().to(device, packing)
        is_devices_choice = self.packing in PACKINGS and self.packing not in SCHEMES
        can_repack = is_devices_choice and "meta" not in (device.type, self.device.type)
        wanted = (packing or packing_for(device, self.layout)) if can_repack else self.packing
        if wanted == self.packing:
            return self._replace(parts=[part.to(device) for part in self.parts])
        chosen = wanted  # unless it cannot hold these codes

        def repack(*parts: Tensor) -> Parts:
            nonlocal chosen
            codes = PACKINGS[self.packing].unpack(*parts, self.layout)
            packed, chosen = pack(codes, self.layout, device, wanted)
            return packed

        parts = self.map(repack)
        return PackedMatrix(parts, chosen, self.layout)

    def prepared_for(self, dtype: torch.dtype) -> "PackedMatrix":
        """Repack for inputs of `dtype`, if the device has no opdeck kernel for this packing."""
        if self.packing in PREPARED:
            return self if self.parts[2].dtype is dtype else self.unprepared().prepared_for(dtype)
        if fallback := FALLBACKS.get(self.packing):
            is_ready = fallback.container != "prepared" or self.parts[1].dtype is dtype
            return self if is_ready else self.unprepared().prepared_for(dtype)
        if self.packing in COMPACT:
            return self._in_fallback(dtype)
        if not self._can_be_prepared():
            return self
        layout, has_order = self.layout, self.packing == "reordered"
        form = packed_products.form_for(layout, self.device, dtype)
        is_ready = not has_order and self.parts[1].dtype is dtype
        if form is None and (is_ready or self.device.type == "cpu"):
            return self

        def prepare(*parts: Tensor) -> Parts:
            if not has_order:
                return rows.prepare(parts[0], parts[1], form, dtype, layout)
            weight, grid = rows.pack(from_tiles(parts[0], layout), layout)
            return *rows.prepare(weight, grid, form, dtype, layout), parts[1]

        return PackedMatrix(self.map(prepare), PREPARED[has_order], layout)

    def unprepared(self) -> "PackedMatrix":
        """Undo `prepared_for`. A matrix is sliced, moved and stored only in this form."""
        if fallback := FALLBACKS.get(self.packing):
            tiles = self.map(lambda *parts: fallback.unpack(parts, self.layout))
            return PackedMatrix(tiles, fallback.compact, self.layout)
        if self.packing not in PREPARED:
            return self
        layout, has_order = self.layout, self.packing != "prepared"

        def restore(codes: Tensor, grid: Tensor, numbers: Tensor, *order: Tensor) -> Parts:
            weight = packed_products.bytes_of(codes, layout)
            if not has_order:
                return weight, grid
            return to_tiles(rows.unpack(weight, grid, layout), layout), *order

        return PackedMatrix(self.map(restore), "reordered" if has_order else "rows", layout)

    def _in_fallback(self, dtype: torch.dtype) -> "PackedMatrix":
        layout, form = self.layout, None
        fallback = (
            fallback_on(self.device, layout, self.packing) if has_values(self.parts[0]) else None
        )
        if fallback is None:
            return self
        if fallback.container == "prepared":
            form = widened.form_for(layout, fallback.scheme, self.device, dtype)
            if form is None and self.device.type == "cpu":
                return self
        parts = self.map(lambda *parts: fallback.pack(parts, form, dtype, layout))
        return PackedMatrix(parts, fallback.packing, layout)

    def _can_be_prepared(self) -> bool:
        if self.packing not in ("rows", "reordered") or not has_values(self.parts[0]):
            return False
        scheme = (self.layout.bits, self.parts[1].shape[-1], self.parts[1].dtype)
        if self.packing == "rows" and scheme not in TILED_SCHEMES:
            return False
        is_whole = self.layout.in_features % self.layout.group_size == 0
        return is_whole and packing_for(self.device, self.layout) == "rows"


def scheme_of(packing: str) -> Scheme | None:
    """The compact scheme of a packing, also of a fallback. None if it has none."""
    if packing in WITH_COLUMNS:
        return SCHEMES[WITH_COLUMNS[packing][0]]
    return FALLBACKS[packing].scheme if packing in FALLBACKS else SCHEMES.get(packing)


def map_matrices(function: Callable[..., Parts], parts: Parts, *, is_stack: bool) -> Parts:
    if not is_stack:
        return function(*parts)
    results = [function(*matrix) for matrix in zip(*parts, strict=True)]
    return [torch.stack(each) for each in zip(*results, strict=True)]
