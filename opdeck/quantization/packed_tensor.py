"""The fields of a quantized weight, apart from its class so that its operators can import them."""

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
    """Decides what an in-place write to a quantized tensor does."""

    WEIGHT = "weight"  # accepts `copy_` of a whole tensor, and refuses other writes
    VIEW = "view"  # a slice, which is really a copy, so it refuses all writes
    COPY = "copy"  # a clone, which a write turns into plain floats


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
        """Wrap an operator's result in a tensor that rounds its inputs as this one does."""
        raise NotImplementedError


def has_codes(tensor: Tensor) -> TypeGuard[PackedTensor]:
    """Whether the tensor is quantized, and not a view or clone that holds float values."""
    return isinstance(tensor, PackedTensor) and tensor.packing != FLOAT


def parts_of(weight: PackedTensor) -> tuple[Tensor, ...]:
    """The tensors that store the weight. The common packings come first, for speed."""
    if weight.packing in ("tiles", FLOAT) or weight.packing in SCHEMES:
        return (weight.packed,)
    if weight.packing in ("planes", "rows"):
        return weight.packed, weight.grid
    return tuple(getattr(weight, name) for name in PART_NAMES[weight.packing])
