"""The quantizer in plain torch. Every kernel gives these results bit for bit.

So each step is spelled out: fp32 throughout, true division, and no fused multiply-add.
"""

from functools import reduce
from operator import or_

import torch
from torch import Tensor

from opdeck._utils.bits import force_rounding
from opdeck._utils.torch_internals import is_transformed

_LOW_32 = 0xFFFFFFFF
# Just under fp32's largest value, a 127th of which rounds up so that 127 steps overflow.
LARGEST_SPAN = float.fromhex("0x1.fffffcp127")


def code_range(bits: int, symmetric: bool) -> tuple[int, int]:
    top = 2 ** (bits - 1) - 1
    return (-top, top) if symmetric else (0, 2**bits - 1)


def group_range(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """Each group's least and greatest value; both are NaN if it holds a NaN or an infinity."""
    width = x.shape[-1]
    size = max(1, min(group_size, width))
    values = x.float()
    if padding := -width % size:
        values = torch.cat([values, values[..., -1:].expand(*x.shape[:-1], padding)], -1)
    groups = values.reshape(*x.shape[:-1], (width + padding) // size, size)
    least, greatest = groups.amin(-1), groups.amax(-1)
    finite = groups.isfinite().all(-1)  # XLA's least and greatest pass over a NaN
    return least.where(finite, torch.nan), greatest.where(finite, torch.nan)


def grid(x: Tensor, bits: int, group_size: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    least, greatest = group_range(x, group_size)
    span = torch.maximum(-least, greatest) if symmetric else greatest - least
    # A tensor as divisor: on a GPU, torch multiplies by the reciprocal of a number.
    step = span.clamp(max=LARGEST_SPAN) / torch.full_like(span, code_range(bits, symmetric)[1])
    return step.where(span.isfinite(), torch.nan), torch.zeros_like(step) if symmetric else least


def noise(seed: Tensor, shape: torch.Size) -> Tensor:
    """Uniform in [0, 1), from a hash of the seed and each value's position."""
    state = torch.arange(shape.numel(), device=seed.device).view(shape) + seed[0]
    state = _mix(_mix(state & _LOW_32) ^ (seed[1] & _LOW_32))
    return (state >> 8).float() * 2.0**-24


def _mix(state: Tensor) -> Tensor:
    state = ((state ^ (state >> 16)) * 0x7FEB352D) & _LOW_32
    state = ((state ^ (state >> 15)) * 0x846CA68B) & _LOW_32
    return state ^ (state >> 16)


def spread(per_group: Tensor, group_size: int, width: int) -> Tensor:
    return per_group.repeat_interleave(max(1, min(group_size, width)), -1)[..., :width]


def round_to_codes(
    x: Tensor,
    step: Tensor,
    offset: Tensor | None,
    seed: Tensor | None,
    group_size: int,
    low: int,
    high: int,
) -> Tensor:
    """Unpacked codes as floats. A step of zero and a NaN both give code zero."""
    width = x.shape[-1]
    values = x.float() if offset is None else x.float() - spread(offset, group_size, width)
    values = values / spread(step.where(step != 0, torch.inf), group_size, width)
    values = values.nan_to_num(0.0).clamp(low, high)
    if seed is None:
        return values.round()
    floor = values.floor()
    return floor + (noise(seed, x.shape) < values - floor)


def pack(codes: Tensor, bits: int) -> Tensor:
    per_byte = 8 // bits
    fields = (codes.to(torch.int16) & (2**bits - 1)).to(torch.uint8)
    fields = torch.nn.functional.pad(fields, (0, -codes.shape[-1] % per_byte))
    return reduce(or_, (fields[..., i::per_byte] << i * bits for i in range(per_byte)))


def unpack(packed: Tensor, bits: int, width: int, signed: bool) -> Tensor:
    fields = torch.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1)
    codes, sign = fields.flatten(-2)[..., :width].int(), 2 ** (bits - 1)
    return (codes ^ sign) - sign if signed else codes


def encode(
    x: Tensor,
    step: Tensor,
    offset: Tensor | None,
    seed: Tensor | None,
    bits: int,
    group_size: int,
    low: int,
    high: int,
) -> Tensor:
    return pack(round_to_codes(x, step, offset, seed, group_size, low, high), bits)


def quantize(
    x: Tensor, seed: Tensor | None, bits: int, group_size: int, symmetric: bool
) -> tuple[Tensor, Tensor, Tensor]:
    step, offset = grid(x, bits, group_size, symmetric)
    codes = encode(x, step, offset, seed, bits, group_size, *code_range(bits, symmetric))
    return codes, step, offset


def dequantize(
    codes: Tensor,
    step: Tensor,
    offset: Tensor | None,
    bits: int,
    group_size: int,
    width: int,
    signed: bool,
    dtype: torch.dtype,
) -> Tensor:
    return to_values(unpack(codes, bits, width, signed).float(), step, offset, group_size, dtype)


def to_values(
    codes: Tensor, step: Tensor, offset: Tensor | None, group_size: int, dtype: torch.dtype
) -> Tensor:
    values = codes * spread(step, group_size, codes.shape[-1])
    if offset is not None:
        values = force_rounding(values) + spread(offset, group_size, codes.shape[-1])
    return values.to(dtype)


def fake_quantize(
    x: Tensor, seed: Tensor | None, bits: int, group_size: int, symmetric: bool
) -> Tensor:
    if x.requires_grad or is_transformed():  # the second term is zero, and carries the derivatives
        return _round_trip(x.detach(), seed, bits, group_size, symmetric) + (x - x.detach())
    return _round_trip(x, seed, bits, group_size, symmetric)


def _round_trip(
    x: Tensor, seed: Tensor | None, bits: int, group_size: int, symmetric: bool
) -> Tensor:
    step, offset = grid(x, bits, group_size, symmetric)
    codes = round_to_codes(x, step, offset, seed, group_size, *code_range(bits, symmetric))
    return to_values(codes, step, offset, group_size, x.dtype)


def fake_quantize_(
    x: Tensor, seed: Tensor | None, bits: int, group_size: int, symmetric: bool
) -> None:
    x.copy_(_round_trip(x, seed, bits, group_size, symmetric))
