"""The format of a low-precision KV cache, whose keys and values have fewer bits than the queries.

Each token of each head is stored on its own, so writing one changes no other.

16-bit floats are stored as they are. In 8 bits a head of `size` values is one row of uint8: `size`
codes, and then for each group of 32 a step and an offset in little-endian bf16. A value is
`code * step + offset`, whose product is exact in fp32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.bits import floats_in, from_magnitude, magnitude_of

STORED_TYPES = (torch.float16, torch.bfloat16, torch.uint8)
GROUP, GRID_BYTES = 32, 4
MIN_STEP = 2.0**-100  # no division by zero, and no subnormal number


def row_bytes(size: int) -> int:
    return size + GRID_BYTES * ((size + GROUP - 1) // GROUP)


def head_size(stored: Tensor) -> int:
    width = stored.shape[-1]
    if stored.dtype is not torch.uint8:
        return width
    return max(width - GRID_BYTES * ((width + GROUP + GRID_BYTES - 1) // (GROUP + GRID_BYTES)), 0)


def pack_heads(x: Tensor) -> Tensor:
    """Every kernel gives these bytes. A group with a NaN or an infinity becomes NaN throughout.

    A group's range includes zero, and its step and offset are rounded outwards, so nothing clips.
    """
    size = x.shape[-1]
    groups = F.pad(x.float(), (0, -size % GROUP)).unflatten(-1, (-(-size // GROUP), GROUP))
    depth = _rounded_up((-groups.amin(-1)).clamp(min=0))
    span = groups.amax(-1).clamp(min=0) + from_magnitude(depth, 7)
    step = _rounded_up((span * (1 / 255)).clamp(min=MIN_STEP))
    is_non_finite = ~(groups.isfinite().all(-1) & span.isfinite())
    step, depth = step.masked_fill(is_non_finite, 0x7FC0), depth.masked_fill(is_non_finite, 0)
    codes = (groups + from_magnitude(depth, 7)[..., None]) / from_magnitude(step, 7)[..., None]
    codes = codes.masked_fill(is_non_finite[..., None], 0).round().clamp(max=255).int()
    grids = torch.stack([step & 255, step >> 8, depth & 255, depth >> 8 | 128], -1)
    return torch.cat([codes.flatten(-2)[..., :size], grids.flatten(-2)], -1).to(torch.uint8)


def _rounded_up(magnitudes: Tensor) -> Tensor:
    """The bits of the next bf16."""
    return (magnitude_of(magnitudes) + 0xFFFF) >> 16


def widen(stored: Tensor, dtype: torch.dtype) -> Tensor:
    if stored.dtype is not torch.uint8:
        return stored.to(dtype)
    size = head_size(stored)
    grids = stored[..., size:].unflatten(-1, (-(-size // GROUP), 2, 2))
    step, offset = floats_in(grids, torch.bfloat16).split(1, -1)
    codes = F.pad(stored[..., :size], (0, -size % GROUP)).unflatten(-1, (grids.shape[-3], GROUP))
    return (codes * step + offset).flatten(-2)[..., :size].to(dtype)
