"""Reads the rarer block types, by recovering their codes from the `gguf` package's dequantizer.

In each of these types, the values of a group are small integer multiples of one scale. They are
held exactly, in wider codes than the file has.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck._utils.imports import require
from opdeck.ops.linear.packings.compact import to_compact
from opdeck.ops.linear.packings.layout import Codes, Layout
from opdeck.ops.linear.packings.schemes import Levels, Scales, Scheme

# Every value is an integer multiple of this, and that integer fits in 64 bits.
_GRAIN = 2.0**-30


class Widening(NamedTuple):
    scheme: Scheme
    bits: int
    group_size: int


_SIGNED = Scheme(Levels.SIGNED, Scales.FLOAT32)
_TERNARY = Widening(Scheme(Levels.SIGNED, Scales.FLOAT16), 4, 256)
WIDENINGS = {
    "IQ1_S": Widening(_SIGNED, 5, 32),
    "IQ1_M": Widening(_SIGNED, 5, 16),
    "IQ2_XXS": Widening(_SIGNED, 8, 32),
    "IQ2_XS": Widening(_SIGNED, 8, 16),
    "IQ2_S": Widening(_SIGNED, 8, 16),
    "IQ3_XXS": Widening(_SIGNED, 6, 32),
    "IQ3_S": Widening(_SIGNED, 5, 32),
    "TQ1_0": _TERNARY,
    "TQ2_0": _TERNARY,
    "NVFP4": Widening(Scheme(Levels.FP4, Scales.FLOAT16), 4, 16),
}


def widen(out: Tensor, rows: Tensor, kind: str) -> bool:
    """Fills compact tiles from rows of raw blocks. Returns True if a scale is not finite."""
    scheme, bits, group_size = WIDENINGS[kind]
    shares = rows.chunk(torch.get_num_threads())
    with ThreadPoolExecutor(len(shares)) as pool:  # numpy itself uses one thread
        found = [each for each in pool.map(partial(_codes, kind), shares) if each is not None]
    if len(found) < len(shares):
        return True
    levels, scale = map(torch.cat, zip(*found, strict=True))
    layout = Layout(len(levels), levels.shape[1], bits, group_size)
    out.copy_(to_compact(Codes(levels, scale, None), layout, scheme))
    return False


def _codes(kind: str, rows: Tensor) -> tuple[Tensor, Tensor] | None:
    """The levels and the scales. A group's scale is the greatest common divisor of its values."""
    gguf, numpy = require("gguf", "gguf"), require("numpy", "gguf")
    with numpy.errstate(invalid="ignore"):
        values = gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[kind])
    if not numpy.isfinite(values).all():
        return None
    groups = values.reshape(len(values), -1, WIDENINGS[kind].group_size)
    divisors = numpy.gcd.reduce((groups / _GRAIN).astype(numpy.int64), -1)
    scale = divisors.astype(numpy.float32) * _GRAIN
    levels = (groups / numpy.maximum(scale, _GRAIN)[..., None]).astype(numpy.int8)
    return torch.from_numpy(levels.reshape(values.shape)), torch.from_numpy(scale)
