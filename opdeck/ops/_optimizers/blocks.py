"""Moments in 8 bits. loop.h and triton_programs.py have the same format.

A value keeps the top 11 bits of its fp32 magnitude, which is three bits after the point. Each block
of 256 has an offset that puts its largest value on the highest code, so the codes span 2**32 below
that; or 2**16 beside a sign, where the lowest code is zero. Rounding up or down follows a
low-discrepancy sequence over the steps, or a moment that moves by a thousandth would never move.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._bits import from_magnitude, magnitude_of

BLOCK, DROPPED = 256, 20
BY_STEP, BY_PLACE = 648055, 791547  # 2**20 over the golden and the plastic number


def count(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def decode(codes: Tensor, offsets: Tensor, is_signed: bool) -> Tensor:
    """`offsets` has one value for each block."""
    rows = _as_blocks(codes.int())
    sizes = rows & 127 if is_signed else rows
    values = from_magnitude((sizes + offsets.int()[:, None]) << DROPPED)
    if is_signed:
        values = torch.where(rows > 127, -values, values).masked_fill(sizes == 0, 0)
    return _as_shape(values, codes)


def encode(values: Tensor, is_signed: bool, step: Tensor) -> tuple[Tensor, Tensor]:
    """uint8 codes and int16 offsets."""
    rows, low = _as_blocks(values.float()), 2**DROPPED - 1
    bits = magnitude_of(rows)
    offsets = ((bits.amax(1, keepdim=True) + low >> DROPPED) - (127 if is_signed else 255)).clamp(0)
    places = torch.arange(BLOCK, device=values.device)
    dither = (places * BY_PLACE + step.reshape(()).long() * BY_STEP & low).int()
    codes = ((bits + dither >> DROPPED) - offsets).clamp(0)
    if is_signed:
        codes = codes + (rows < 0).int() * 128
    return _as_shape(codes, values).to(torch.uint8), offsets[:, 0].short()


def _as_blocks(values: Tensor) -> Tensor:
    blocks = count(values.numel())
    return F.pad(values.flatten(), (0, blocks * BLOCK - values.numel())).view(blocks, BLOCK)


def _as_shape(rows: Tensor, like: Tensor) -> Tensor:
    return rows.flatten()[: like.numel()].view(like.shape)
