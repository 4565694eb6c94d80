"""Small floats in plain torch. Every kernel's results are bitwise equal to these.

A code is a sign, `exponent_bits` and `mantissa_bits`, with IEEE's bias and subnormals. Values
round to nearest even, or up with the chance that `noise` in [0, 1) gives, and stop at `largest`.
Codes above that are NaN, or infinite where IEEE's would be. With no exponent bits, a code is an
int8 over 64.

A group's scale is its absmax over `largest`. With `shares_exponent` it is the power of two
that the OCP's MX specification gives, in one byte.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck._utils.bits import from_magnitude, magnitude_of, times_power_of_two


class Format(NamedTuple):
    exponent_bits: int
    mantissa_bits: int
    largest: float

    @property
    def bits(self) -> int:
        return 1 + max(self.exponent_bits, 1) + self.mantissa_bits

    @property
    def lowest(self) -> int:
        """The exponent of the smallest normal value."""
        return 2 - 2 ** (self.exponent_bits - 1) if self.exponent_bits else 0

    @property
    def highest(self) -> int:
        return math.frexp(self.largest)[1] - 1

    @property
    def top(self) -> float:
        """The value of a code of all ones."""
        exponent = self.lowest + 2 ** max(self.exponent_bits, 1) - 2
        return (2 - 2.0**-self.mantissa_bits) * 2.0**exponent

    @property
    def last_code(self) -> int:
        steps = int(self.largest * 2.0 ** (self.mantissa_bits - self.highest))
        return (self.highest - self.lowest << self.mantissa_bits) + steps

    @property
    def per_word(self) -> int:
        """How many codes fill whole bytes."""
        return 8 // math.gcd(8, self.bits)


def encode_floats(
    x: Tensor,
    noise: Tensor | None,
    size: int,
    exponent_bits: int,
    mantissa_bits: int,
    largest: float,
    shares_exponent: bool,
) -> tuple[Tensor, Tensor]:
    f = Format(exponent_bits, mantissa_bits, largest)
    groups = x.float().unflatten(-1, (x.shape[-1] // size, size))
    is_non_finite = (~groups.isfinite()).any(-1, keepdim=True)
    groups = groups.masked_fill(is_non_finite, 0)
    absmax = groups.abs().amax(-1, keepdim=True)
    if shares_exponent:
        biased = ((magnitude_of(absmax) >> 23) - f.highest).clamp(min=0)
        values = times_power_of_two(groups, 127 - biased)
        scale = biased.masked_fill(is_non_finite, 255).byte()
    else:
        scale = (absmax / torch.full_like(absmax, f.largest)).clamp(min=2.0**-126)
        values, scale = groups / scale, scale.masked_fill(is_non_finite, torch.nan)
    sizes = values.abs().clamp(max=f.largest)
    exponents = ((magnitude_of(sizes) >> 23) - 127).clamp(min=f.lowest)
    steps = times_power_of_two(sizes, f.mantissa_bits - exponents)
    if noise is None:
        steps = steps.round()
    else:
        steps = steps.floor() + (noise.reshape(steps.shape) < steps - steps.floor())
    codes = ((exponents - f.lowest << f.mantissa_bits) + steps.int()).clamp(max=f.last_code)
    is_negative = groups.signbit()
    if f.exponent_bits:
        signed = codes + is_negative.int() * 2 ** (f.bits - 1)
    else:
        signed = torch.where(is_negative, -codes, codes) & 255
    return _packed(signed.flatten(-2), f), scale[..., 0]


def decode_floats(
    codes: Tensor,
    scale: Tensor,
    size: int,
    exponent_bits: int,
    mantissa_bits: int,
    largest: float,
    dtype: torch.dtype,
) -> Tensor:
    f = Format(exponent_bits, mantissa_bits, largest)
    fields = _unpacked(codes, f)
    if f.exponent_bits:
        sizes = fields & 2 ** (f.bits - 1) - 1
        # With this bias, no code is an infinity or a NaN.
        values = from_magnitude(sizes, f.mantissa_bits, 2**f.exponent_bits)
        values = values * 2.0 ** (2**f.exponent_bits + f.lowest - 1)
        values = values.masked_fill(sizes > f.last_code, torch.nan)
        values = values.masked_fill(
            (sizes == f.last_code + 1) & (sizes & 2**f.mantissa_bits - 1 == 0), torch.inf
        )
        values = torch.where(fields != sizes, -values, values)
    else:
        values = (fields - (fields > 127).int() * 256).float() / 64
    groups, scale = values.unflatten(-1, (scale.shape[-1], size)), scale[..., None]
    if scale.dtype is torch.uint8:
        powers = (scale.int() - 127).clamp(max=127)
        values = times_power_of_two(groups, powers).masked_fill(scale == 255, torch.nan)
    else:
        values = groups * scale
    return values.flatten(-2).to(dtype)


def _packed(fields: Tensor, f: Format) -> Tensor:
    words = fields.unflatten(-1, (fields.shape[-1] // f.per_word, f.per_word))
    whole = functools.reduce(torch.add, (words[..., n] << n * f.bits for n in range(f.per_word)))
    parts = [whole >> shift & 255 for shift in range(0, f.per_word * f.bits, 8)]
    return torch.stack(parts, -1).flatten(-2).byte()


def _unpacked(codes: Tensor, f: Format) -> Tensor:
    count = f.per_word * f.bits // 8
    words = codes.int().unflatten(-1, (codes.shape[-1] // count, count))
    whole = functools.reduce(torch.add, (words[..., n] << 8 * n for n in range(count)))
    parts = [whole >> n * f.bits & 2**f.bits - 1 for n in range(f.per_word)]
    return torch.stack(parts, -1).flatten(-2)
