"""Random compact weights that between them have each kind of levels and of scales."""

import torch

from opdeck.nn import QuantizedLinear
from opdeck.ops.linear.compact_samples import random_codes
from opdeck.ops.linear.packings.layout import Layout
from opdeck.ops.linear.packings.schemes import SCHEMES
from opdeck.quantization.weight import in_scheme

# Their packing, bits and group size.
KINDS = {
    "Q4_0": ("signed, float16", 4, 32),
    "Q4_K": ("offsets, multiples", 4, 32),
    "Q5_K": ("offsets, multiples", 5, 32),
    "Q6_K": ("signed, multiples", 6, 16),
    "Q8_0": ("signed, float16", 8, 32),
    "IQ4_XS": ("iq4, multiples", 4, 32),
    "MXFP4": ("fp4, powers", 4, 32),
    "fp32 scales": ("signed, float32", 4, 320),
    "4-bit zero points": ("zero points, multiples", 4, 64),
    "8-bit zero points": ("zero points, float16", 8, 320),
}


def compact_weight(kind, seed=0, dtype=torch.float32):
    """Of 37 rows. "ragged" has a width of its own, which ends inside a group."""
    packing, bits, group_size = ("offsets, float16", 6, 64) if kind == "ragged" else KINDS[kind]
    width = 75 if kind == "ragged" else 320
    layout, scheme = Layout(37, width, bits, group_size), SCHEMES[packing]
    codes = random_codes(torch.Generator().manual_seed(seed), layout, scheme)
    return in_scheme(codes, layout, scheme, dtype)


def compact_layer(kind):
    layer = QuantizedLinear.from_float(torch.nn.Linear(320, 37))
    layer.weight = torch.nn.Parameter(compact_weight(kind))
    return layer
