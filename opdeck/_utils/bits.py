"""Exact bits on lazy devices, which cannot reinterpret dtypes and may skip roundings."""

import math

import torch
from torch import Tensor

from .devices import is_eager


def bit_cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.view(dtype)`. It may go through the host, so use it only to pack weights."""
    if tensor.is_cpu or is_eager(tensor.device.type):
        return tensor.view(dtype)
    return tensor.cpu().view(dtype).to(tensor.device)


def force_rounding(tensor: Tensor) -> Tensor:
    """The same values, behind a barrier that stops a compiler from fusing or widening."""
    if tensor.is_cpu or is_eager(tensor.device.type):
        return tensor
    return tensor.masked_fill(tensor.isnan(), torch.nan)


def floats_in(data: Tensor, dtype: torch.dtype) -> Tensor:
    """The fp32 value of each float whose bytes are the last dimension, by exact arithmetic."""
    info = torch.finfo(dtype)
    mantissa_bits, bias = -round(math.log2(info.eps)), 1 - round(math.log2(info.tiny))
    *lower, top = data.int().unbind(-1)
    magnitude = top & 127
    for byte in reversed(lower):
        magnitude = magnitude << 8 | byte
    values = from_magnitude(magnitude, mantissa_bits, bias)
    return torch.where(top > 127, -values, values)


def from_magnitude(bits: Tensor, mantissa_bits: int = 23, bias: int = 127) -> Tensor:
    """The fp32 values of non-negative IEEE floats, whose bits are given as int32."""
    exponent, fraction = bits >> mantissa_bits, bits & (2**mantissa_bits - 1)
    mantissa = fraction.float() * 2.0**-mantissa_bits + (exponent > 0)
    values = times_power_of_two(mantissa, exponent.clamp(1, 2 * bias) - bias)
    is_special = exponent > 2 * bias
    values = values.masked_fill(is_special, torch.inf)
    return values.masked_fill(is_special & (fraction > 0), torch.nan)


def magnitude_of(values: Tensor) -> Tensor:
    """The bits of fp32 values without their signs, as int32. Every NaN gives the usual one."""
    size = values.abs()
    mantissa, exponent = torch.frexp(size.nan_to_num(1.0, 1.0))
    normal = ((exponent + 125) << 23) + (mantissa * 2**24).int()
    is_subnormal = size < 2.0**-126
    subnormal = (size.masked_fill(~is_subnormal, 0) * 2.0**100 * 2.0**49).int()
    bits = torch.where(is_subnormal, subnormal, normal)
    return bits.masked_fill(size.isinf(), 0x7F800000).masked_fill(size.isnan(), 0x7FC00000)


def times_power_of_two(values: Tensor, power: Tensor) -> Tensor:
    """`values * 2**power`, for int32 powers from -127 to 127. torch's pow is inexact."""
    distance, one = power.abs(), torch.ones_like(power)
    factor = (one << (distance >> 3)).float().square().square().square() * (one << (distance & 7))
    return torch.where(power < 0, values / factor, values * factor)
