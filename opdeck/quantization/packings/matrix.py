"""A packed matrix as plain data, without the tensor that stands for its values."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck.ops.linear.layout import Codes, Layout

from .registry import PACKINGS, READERS, REORDERED, pack, packing_for

Parts = Sequence[Tensor]

FLOAT = "float"  # not a packing of codes: the one part has the values themselves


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
        return cls([*REORDERED.pack(codes, layout), order], "reordered", layout)

    @classmethod
    def zeros(cls, layout: Layout, device: torch.device, stack: Sequence[int]) -> "PackedMatrix":
        made_on = device if device.type == "meta" else "cpu"
        tiles = torch.zeros(*stack, *layout.shape, dtype=torch.uint8, device=made_on)
        return cls([tiles], "tiles", layout).to(device)

    @property
    def stack(self) -> tuple[int, ...]:
        """`(count,)` for a stack, and empty for one matrix."""
        return tuple(self.parts[0].shape[: -2 if self.packing in ("rows", FLOAT) else -3])

    @property
    def shape(self) -> tuple[int, ...]:
        if self.packing == FLOAT:
            return tuple(self.parts[0].shape)
        return *self.stack, self.layout.out_features, self.layout.in_features

    @property
    def device(self) -> torch.device:
        return self.parts[0].device

    def codes(self) -> tuple[Codes, Tensor | None]:
        """One matrix's codes, and their order as `from_codes` takes it."""
        codes = READERS[self.packing].unpack(*self.parts, self.layout)
        return codes, self.parts[1] if self.packing == "reordered" else None

    def pick(self, key: int | slice) -> "PackedMatrix":
        """Some of a stack. It shares their memory."""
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
        """Calls it on each matrix's parts, and stacks the results as the matrices are."""
        return map_matrices(function, self.parts, is_stack=bool(self.stack))

    def to(self, device: torch.device, packing: str = "") -> "PackedMatrix":
        """In that packing, or else the device's own. It shares the parts that need no change."""
        can_repack = self.packing in PACKINGS and "meta" not in (device.type, self.device.type)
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


def map_matrices(function: Callable[..., Parts], parts: Parts, *, is_stack: bool) -> Parts:
    if not is_stack:
        return function(*parts)
    results = [function(*matrix) for matrix in zip(*parts, strict=True)]
    return [torch.stack(each) for each in zip(*results, strict=True)]
