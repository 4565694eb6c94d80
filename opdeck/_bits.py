"""Exact bits on lazy devices, which view no type as another, and whose compilers skip roundings."""

import math

import torch
from torch import Tensor

_EAGER = ("cpu", "cuda", "xpu", "mps", "sim", "meta")


def bit_cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.view(dtype)`, for packing. It may go through the host, so no call should need it."""
    if tensor.device.type in _EAGER:
        return tensor.view(dtype)
    return tensor.cpu().view(dtype).to(tensor.device)


def as_stored(tensor: Tensor) -> Tensor:
    """The same values, rounded for certain: no fused multiply-add or wider type reaches across."""
    if tensor.device.type in _EAGER:
        return tensor
    return tensor.masked_fill(tensor.isnan(), torch.nan)


def floats_in(data: Tensor, dtype: torch.dtype) -> Tensor:
    """The fp32 value of each float whose bytes are the last dimension, by exact arithmetic."""
    info = torch.finfo(dtype)
    digits, bias = -round(math.log2(info.eps)), 1 - round(math.log2(info.tiny))
    *lower, top = data.int().unbind(-1)
    magnitude = top & 127
    for byte in reversed(lower):
        magnitude = magnitude << 8 | byte
    exponent, fraction = magnitude >> digits, magnitude & (2**digits - 1)
    mantissa = fraction.float() * info.eps + (exponent > 0)
    power = exponent.clamp(1, 2 * bias) - bias
    # torch's pow and exp2 need not be exact.
    distance, one = power.abs(), torch.ones_like(power)
    factor = (one << (distance >> 3)).float().square().square().square() * (one << (distance & 7))
    values = torch.where(power < 0, mantissa / factor, mantissa * factor)
    is_special = exponent > 2 * bias
    values = values.masked_fill(is_special, torch.inf)
    values = values.masked_fill(is_special & (fraction > 0), torch.nan)
    return torch.where(top > 127, -values, values)
