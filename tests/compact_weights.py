"""Random weights in the compact packings."""

import torch

from opdeck.ops.linear.compact_samples import random_codes
from opdeck.ops.linear.layout import Layout
from opdeck.ops.linear.schemes import SCHEMES
from opdeck.quantization.weight import in_scheme

# A packing, bits and group size: those of GGUF's types, and two of opdeck's own.
Q4_0, Q8_0 = ("signed, float16", 4, 32), ("signed, float16", 8, 32)
Q4_K, Q5_K = ("offsets, multiples", 4, 32), ("offsets, multiples", 5, 32)
Q6_K, MXFP4 = ("signed, multiples", 6, 16), ("fp4, powers", 4, 32)
IQ4_NL = ("iq4, float16", 4, 32)
ZEROS, ZEROS_5 = ("zero points, multiples", 4, 32), ("zero points, multiples", 5, 16)


def compact_weight(packing, bits=4, group_size=32, shape=(40, 600), seed=0):
    """A matrix, or a stack of them."""
    if len(shape) == 3:
        seeds = range(seed, seed + shape[0])
        stack = torch.stack(
            [compact_weight(packing, bits, group_size, shape[1:], s) for s in seeds]
        )
        return stack.detach()
    layout, scheme = Layout(*shape, bits, min(group_size, shape[1])), SCHEMES[packing]
    codes = random_codes(torch.Generator().manual_seed(seed), layout, scheme)
    return in_scheme(codes, layout, scheme, torch.float32)


def form_of(weight):
    return weight.packing, weight.bits, weight.group_size


def assert_same(weight, expected):
    assert form_of(weight) == form_of(expected) and weight.shape == expected.shape
    assert torch.equal(weight.packed, expected.packed)
