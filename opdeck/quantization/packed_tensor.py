"""What a quantized weight holds: all that torch's operators on it need to know."""

import enum
from typing import TypeGuard

import torch
from torch import Tensor

from opdeck.ops.linear.packings.layout import Layout
from opdeck.ops.linear.packings.schemes import SCHEMES

from .packings.fallbacks import FALLBACKS
from .packings.matrix import FLOAT, PackedMatrix
from .packings.registry import WITH_COLUMNS

PART_NAMES = {
    "tiles": ("packed",),
    "planes": ("packed", "grid"),
    "rows": ("packed", "grid"),
    "reordered": ("packed", "order"),
    "prepared": ("packed", "grid", "numbers"),
    "prepared, reordered": ("packed", "grid", "numbers", "order"),
    FLOAT: ("packed",),
    **dict.fromkeys(SCHEMES, ("packed",)),
    **{name: ("packed", part) for name, (_, part) in WITH_COLUMNS.items()},
}
_CONTAINER_PARTS = {**PART_NAMES, "prepared": ("packed", "numbers")}
PART_NAMES |= {
    name: (*_CONTAINER_PARTS[fallback.container], "scales", "units", *fallback.column_parts)
    for name, fallback in FALLBACKS.items()
}


class Role(enum.Enum):
    """What a write to a quantized tensor does."""

    WEIGHT = "weight"  # it takes whole new values, and refuses any other write
    VIEW = "view"  # it is a copy of some of a weight, so a write would be lost, and is refused
    COPY = "copy"  # it belongs to nobody else, so a write turns it into plain floats


class PackedTensor(Tensor):
    """The base of `QuantizedWeight`, whose docstring describes these fields."""

    packing: str
    code_layout: Layout
    packed: Tensor
    grid: Tensor
    numbers: Tensor
    order: Tensor
    divisor: Tensor
    scales: Tensor
    units: Tensor
    role: Role

    @property
    def matrix(self) -> PackedMatrix:
        parts = [getattr(self, name) for name in PART_NAMES[self.packing]]
        return PackedMatrix(parts, self.packing, self.code_layout)

    def derive(self, matrix: PackedMatrix, dtype: torch.dtype, role: Role) -> "PackedTensor":
        """The tensor for an operator's result."""
        raise NotImplementedError


def has_codes(tensor: Tensor) -> TypeGuard[PackedTensor]:
    return isinstance(tensor, PackedTensor) and tensor.packing != FLOAT


def parts_of(weight: PackedTensor) -> tuple[Tensor, ...]:
    if weight.packing in ("tiles", FLOAT) or weight.packing in SCHEMES:
        return (weight.packed,)
    if weight.packing in ("planes", "rows"):
        return weight.packed, weight.grid
    return tuple(getattr(weight, name) for name in PART_NAMES[weight.packing])
