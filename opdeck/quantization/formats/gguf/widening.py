"""The rarer block types, whose codes are recovered from the `gguf` package's dequantizer.

In each of them, the values of a group are small whole multiples of one number.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from opdeck._utils.imports import require
from opdeck.ops.linear.compact import to_compact
from opdeck.ops.linear.layout import Codes, Layout
from opdeck.ops.linear.schemes import Levels, Scales, Scheme

# Every value is a whole number of these, and less than 2 ** 63 of them.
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
    """Fills compact tiles from rows of blocks. It gives True if a scale is not finite."""
    gguf, numpy = require("gguf", "gguf"), require("numpy", "gguf")
    scheme, bits, group_size = WIDENINGS[kind]
    with numpy.errstate(invalid="ignore"):
        values = torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[kind]))
    if not values.isfinite().all():
        return True
    groups = values.unflatten(1, (-1, group_size))
    divisors = (groups / _GRAIN).long()
    while divisors.shape[-1] > 1:
        divisors = torch.gcd(*divisors.chunk(2, -1))
    scale = divisors.float() * _GRAIN
    levels = (groups / scale.clamp(min=_GRAIN)).flatten(1).to(torch.int8)
    layout = Layout(*values.shape, bits, group_size)
    out.copy_(to_compact(Codes(levels, scale[..., 0], None), layout, scheme))
    return False
