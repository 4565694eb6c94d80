"""Moments in 8 bits. blocks.h and triton_blocks.py have the same format.

A code is a value's fp32 magnitude, less its block's base, without the low bits. Code 0 is zero, and
a moment with a sign keeps it in the top bit. Each block of 256 drops as few bits as let its codes
reach from its largest value to its least, so an outlier costs its neighbours precision and not
their magnitude. Values are rounded up or down at random, or a moment that moves by a thousandth
would never move.

A block's offset has the top 11 bits of its base, and above them the dropped bits less 17. That
field is 0 in version 1, which dropped 20 bits, and had no code for zero in a moment without a sign.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.bits import from_magnitude, magnitude_of

BLOCK = 256
BASE_BITS, BASE_SHIFT = 11, 20
FEWEST_DROPPED, MOST_DROPPED = 18, 23  # five mantissa bits, and none
SPARE_CODES = 7  # for zero, and for rounding the base
# Far below any usual eps, by whether the moment has a sign: 2**-64 and 2**-32. What decays to less
# leaves its block two mantissa bits.
NEGLIGIBLE = (63 << 23, 95 << 23)
DROPPED_FOR_NEGLIGIBLE = 21
# A moment under 2**-8 of its divisor's root moves nothing, and leaves its block three.
IDLE, DROPPED_FOR_IDLE = (127 - 16) << 22, 20
INFINITY = 0x7F800000
BY_STEP, BY_PLACE = 2654435769, 3242174889  # 2**32 over the golden and the plastic number
RUN_BITS, MIXERS = 3, (0x21F0AAAD, 0x735A2D97)
# An fp32 count stops at 2**24, and a dither that stopped with it would round with a bias. So the
# count goes back from there, in a cycle of prime length.
LAST_STEP, STEP_AFTER_LAST = 2**24, 2**24 - 65520


def count(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def is_readable(offsets: Tensor) -> bool:
    """Whether every block has version 1 or 2."""
    end = (MOST_DROPPED - FEWEST_DROPPED + 2) << BASE_BITS
    return bool(((offsets >= 0) & (offsets < end)).all())


def decode(codes: Tensor, offsets: Tensor, is_signed: bool) -> Tensor:
    """`offsets` has one value for each block."""
    rows, offsets = _as_blocks(codes.int()), offsets.int()[:, None]
    field, base = offsets >> BASE_BITS, (offsets & (2**BASE_BITS - 1)) << BASE_SHIFT
    dropped = (field + (FEWEST_DROPPED - 1)).masked_fill(field == 0, BASE_SHIFT)
    sizes = rows & 127 if is_signed else rows
    values = from_magnitude(base + (sizes << dropped))
    if is_signed:
        return _as_shape(torch.where(rows > 127, -values, values).masked_fill(sizes == 0, 0), codes)
    return _as_shape(values.masked_fill((sizes == 0) & (field != 0), 0), codes)


def encode(
    values: Tensor, is_signed: bool, step: Tensor, divisor: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """uint8 codes and int16 offsets. The step divides the values by the root of `divisor`."""
    rows = _as_blocks(values.float())
    bits = magnitude_of(rows)
    base, dropped = _window(bits, is_signed, divisor)
    # XLA shifts right only by constants, so the rest of each shift is made up for on the left.
    spread = MOST_DROPPED - FEWEST_DROPPED
    dither = (_dither(step, rows.device) << (dropped - FEWEST_DROPPED)) >> spread
    finest = (bits - base + dither).clamp(0) >> FEWEST_DROPPED
    codes = (finest << (MOST_DROPPED - dropped)) >> spread
    # A moment without a sign is a divisor, so only zero may become zero.
    codes = codes + (rows < 0).int() * 128 if is_signed else codes.maximum(bits.clamp(max=1))
    offsets = ((dropped - (FEWEST_DROPPED - 1)) << BASE_BITS) + (base >> BASE_SHIFT)
    return _as_shape(codes, values).to(torch.uint8), offsets[:, 0].short()


def _window(bits: Tensor, is_signed: bool, divisor: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each block's base and dropped bits, as columns."""
    highest = 127 if is_signed else 255
    reach, top = highest - SPARE_CODES, bits.amax(1, keepdim=True)
    spans = (top - bits).masked_fill(bits == 0, 0)
    if divisor is not None:
        is_idle = bits - IDLE < magnitude_of(_as_blocks(divisor.float())) >> 1
        spans = torch.where(is_idle, spans.clamp(max=reach << DROPPED_FOR_IDLE), spans)
    bounded = spans.clamp(max=reach << DROPPED_FOR_NEGLIGIBLE)
    span = torch.where(bits < NEGLIGIBLE[is_signed], bounded, spans).amax(1, keepdim=True)
    dropped = torch.full_like(top, FEWEST_DROPPED)
    for tried in range(FEWEST_DROPPED, MOST_DROPPED):
        dropped = dropped + (span > reach << tried).int()
    # A NaN needs a mantissa bit.
    dropped = torch.minimum(dropped, MOST_DROPPED - (top > INFINITY).int())
    # A base on the grid keeps the grid still, so a value that has not changed is not rounded again.
    spacing = torch.ones_like(top) << dropped
    unit = spacing.clamp(2**BASE_SHIFT)
    return ((top - highest * spacing).clamp(0) + unit - 1) & -unit, dropped


def _dither(step: Tensor, device: torch.device) -> Tensor:
    """23 bits for each place, spread evenly over a block and over a run of steps, so that errors
    cancel. Each run starts from a hash: a longer one would resonate with periodic gradients."""
    mask = 2**32 - 1
    number = step.reshape(()).long() & mask
    start = number >> RUN_BITS
    for mixer in MIXERS:
        start = ((start ^ (start >> 15)) * mixer) & mask
    start = start + (number & (2**RUN_BITS - 1)) * BY_STEP
    return (((torch.arange(BLOCK, device=device) * BY_PLACE + start) & mask) >> 9).int()


def _as_blocks(values: Tensor) -> Tensor:
    blocks = count(values.numel())
    return F.pad(values.flatten(), (0, blocks * BLOCK - values.numel())).view(blocks, BLOCK)


def _as_shape(rows: Tensor, like: Tensor) -> Tensor:
    return rows.flatten()[: like.numel()].view(like.shape)
