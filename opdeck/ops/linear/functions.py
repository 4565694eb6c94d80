"""The linear op on its own, with a weight in tiles."""

from dataclasses import dataclass

import torch
from torch import Tensor

from . import operators


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A linear layer's weight as int8 or int4, in the order that the kernels read it."""

    data: Tensor
    out_features: int
    in_features: int
    bits: int
    group_size: int

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The `[out_features, in_features]` values that the codes stand for."""
        every = torch.arange(self.out_features, device=self.data.device)
        return operators.weight_rows(self.data, every, dtype, *_layout_of(self))


def pack_weight(weight: Tensor, bits: int = 8, group_size: int | None = None) -> PackedWeight:
    """Quantize an `[out_features, in_features]` weight.

    With no `group_size`, int8 has a scale for each row and int4 one for each 32 values.
    """
    from opdeck.quantization.algorithms.fitting import choose_layout, quantize_matrix

    if weight.dim() != 2 or not weight.is_floating_point():
        raise ValueError(f"weight must be a float matrix, not {weight.dtype} {list(weight.shape)}")
    layout = choose_layout(weight.shape[0], weight.shape[1], bits, group_size)
    return PackedWeight(quantize_matrix(weight, layout, "tiles")[0], *layout)


def quantized_linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, with `x` rounded to int8 in blocks of 32 on the way."""
    return operators.quantized_linear(x, weight.data, bias, *_layout_of(weight))


def _layout_of(weight: PackedWeight) -> tuple[int, int, int, int]:
    return weight.out_features, weight.in_features, weight.bits, weight.group_size
