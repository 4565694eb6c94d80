"""The result of `quantize`."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from . import reference


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Packed codes and their groups' grids: a value is `code * scale + offset`.

    Each row of `data` starts on a byte and holds `bits`-bit codes, low bits first. They are two's
    complement when symmetric (`offset` is None) and unsigned when not.
    """

    data: Tensor  # uint8, [..., ceil(width * bits / 8)]
    scale: Tensor  # fp32, [..., groups]
    offset: Tensor | None  # fp32, [..., groups]
    bits: int
    group_size: int | None
    shape: torch.Size
    dtype: torch.dtype

    @property
    def symmetric(self) -> bool:
        return self.offset is None

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.data, self.scale, self.offset) if t is not None)

    def codes(self) -> Tensor:
        """The unpacked codes as int32, in the original shape."""
        return reference.unpack(self.data, self.bits, self.shape[-1], self.symmetric)

    def to(self, device: torch.device | str) -> "QuantizedTensor":
        device = torch.device(device)
        offset = None if self.offset is None else self.offset.to(device)
        return replace(self, data=self.data.to(device), scale=self.scale.to(device), offset=offset)
