"""The format of 8-bit moments. cpu/blocks.h and triton/blocks.py implement the same one.

A code is the bit pattern of a value's fp32 magnitude, minus its block's base, with the low bits
dropped. Code 0 is zero, and a signed moment keeps its sign in the top bit. Each block of 256 values
drops as few bits as it can while its codes still span its largest and its smallest value. So an
outlier costs its neighbours precision, but does not flush them to zero.

With 5, 4, 3, 2, 1 or 0 mantissa bits, a block of an unsigned moment spans a factor of 2**7, 2**15,
2**31, 2**62, 2**124 or 2**248. A signed one spans 2**3, 2**7, 2**15, 2**30, 2**60 or 2**120.

Rounding is stochastic, or a moment that changes by a thousandth a step would never change. The
noise depends only on the step count and the position, so a run is reproducible.

A block's int16 offset holds the top 11 bits of its base, and above them the number of dropped bits
minus 17. That field is 0 in version 1, which always dropped 20 bits and had no code for zero in an
unsigned moment. The kernels read both versions, since version 1 has a code that version 2 cannot
hold, and write version 2.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.bits import from_magnitude, magnitude_of

BLOCK = 256
BASE_BITS, BASE_SHIFT = 11, 20
FEWEST_DROPPED, MOST_DROPPED = 18, 23  # five mantissa bits, and none
SPARE_CODES = 7  # for zero, and for rounding the base
# Magnitudes far below any usual eps: 2**-64 for an unsigned moment, and 2**-32 for a signed one. A
# value that decays below this cannot cost its block the last two mantissa bits.
NEGLIGIBLE = (63 << 23, 95 << 23)
DROPPED_FOR_NEGLIGIBLE = 21
# A moment under 2**-8 of the square root of its divisor hardly moves the parameter. It cannot cost
# its block the last three mantissa bits.
IDLE, DROPPED_FOR_IDLE = (127 - 16) << 22, 20
INFINITY = 0x7F800000
# 2**32 divided by the golden ratio, and by the plastic number
BY_STEP, BY_PLACE = 2654435769, 3242174889
RUN_BITS, MIXERS = 3, (0x21F0AAAD, 0x735A2D97)
# An fp32 step count stops growing at 2**24, and a dither that stopped with it would round with a
# bias. So the count wraps around from there, in a cycle of prime length.
LAST_STEP, STEP_AFTER_LAST = 2**24, 2**24 - 65520


def count(size: int) -> int:
    """The number of blocks for this many values."""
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
    """Returns uint8 codes and int16 offsets.

    `divisor` is the moment by whose square root the step divides these values, if there is one.
    """
    rows = _as_blocks(values.float())
    bits = magnitude_of(rows)
    base, dropped = _window(bits, is_signed, divisor)
    # XLA shifts right only by constants, so the rest of each shift is made up for on the left.
    spread = MOST_DROPPED - FEWEST_DROPPED
    dither = (_dither(step, rows.device) << (dropped - FEWEST_DROPPED)) >> spread
    finest = (bits - base + dither).clamp(0) >> FEWEST_DROPPED
    codes = (finest << (MOST_DROPPED - dropped)) >> spread
    # An unsigned moment is a divisor, so only an exact zero may be encoded as zero.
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
    # Align the base to the spacing of the codes. The representable values then stay the same from
    # step to step, so a value that has not changed is not rounded again.
    spacing = torch.ones_like(top) << dropped
    unit = spacing.clamp(2**BASE_SHIFT)
    return ((top - highest * spacing).clamp(0) + unit - 1) & -unit, dropped


def _dither(step: Tensor, device: torch.device) -> Tensor:
    """23 bits of rounding noise for each position in a block.

    The noise is spread evenly over a block and over a run of steps, so that the errors cancel. Each
    run starts from a hash, since one long sequence would resonate with periodic gradients.
    """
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
