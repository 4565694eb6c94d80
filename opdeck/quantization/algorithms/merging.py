"""Stochastic rounding, which on average keeps changes that are smaller than a quantization step."""

import torch
from torch import Tensor

from opdeck._utils.bits import bit_cast
from opdeck.ops.linear.packings.compact import HALF_BLOCK
from opdeck.ops.linear.packings.layout import BLOCK, Codes
from opdeck.quantization.packings.matrix import PackedMatrix
from opdeck.quantization.packings.slicing import stack

from .fitting import choose_layout

_GROUP_SIZE = 64


def with_small_changes(old: PackedMatrix, values: Tensor) -> PackedMatrix:
    """Quantize the updated `values` of the matrix `old` to int8, with stochastic rounding.

    The nearest code would mostly be the old one, so an adapter's update would be lost. The result
    is int8 even if `old` is int4, whose error would swamp the update. It depends only on the
    arguments.
    """
    if not values.isfinite().all():
        raise ValueError("the merged weight holds a NaN or an infinity")
    keeps_groups = old.layout.bits == 8 and "reordered" not in old.packing
    size = old.layout.group_size if keeps_groups else _GROUP_SIZE
    if size == HALF_BLOCK and old.compact_packing:  # tiles would pad each group
        size = BLOCK
    layout = choose_layout(values.shape[-2], values.shape[-1], 8, size)
    # With a fixed seed, the same elements would round up in every merge, and the others never.
    generator = torch.Generator().manual_seed(checksum(values))
    matrices = []
    for matrix in values.reshape(-1, *layout[:2]):
        groups = layout.to_groups(matrix.float())
        scale = groups.abs().amax(-1, keepdim=True) / 127
        noise = torch.rand(groups.shape, generator=generator, device="cpu").to(groups.device)
        codes = (groups / scale).nan_to_num_().add_(noise).floor_().clamp_(-127, 127)
        codes = layout.from_groups(codes).to(torch.int8)
        matrices.append(PackedMatrix.from_codes(Codes(codes, scale[..., 0], None), layout))
    return stack(matrices) if values.dim() == 3 else matrices[0]


def checksum(values: Tensor) -> int:
    """A hash of the values' fp32 bits, from their sums by row and by column."""
    bits = bit_cast(values.float().contiguous(), torch.int32).flatten(0, -2)
    sums = torch.cat([bits.sum(0), bits.sum(1)]).tolist()
    return hash(tuple(sums)) % 2**32
