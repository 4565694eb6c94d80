"""Random compact weights of any form and shape, and small models that have them."""

import itertools

import torch

from opdeck import inject_model
from opdeck.nn import QuantizedWeight
from opdeck.ops.linear.compact_samples import random_codes
from opdeck.ops.linear.packings.layout import Layout
from opdeck.ops.linear.packings.schemes import SCHEMES
from opdeck.quantization.weight import in_scheme

# A packing, bits and group size: those of GGUF's types, and one of opdeck's own.
Q4_0, Q8_0 = ("signed, float16", 4, 32), ("signed, float16", 8, 32)
Q4_K, Q5_K = ("offsets, multiples", 4, 32), ("offsets, multiples", 5, 32)
Q6_K, MXFP4 = ("signed, multiples", 6, 16), ("fp4, powers", 4, 32)
IQ4_NL = ("iq4, float16", 4, 32)
ZEROS = ("zero points, multiples", 4, 32)
# Each kind that compressed-tensors' layout holds.
PORTABLE = [
    (f"{levels}, {scales}", bits, size)
    for levels in ("zero points", "signed")
    for scales, bits, size in (
        ("multiples", 6, 16),
        ("multiples", 4, 32),
        ("float16", 5, 64),
        ("multiples", 8, 32),
        ("float32", 4, 32),
        ("powers", 8, 32),
    )
]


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


def with_compact_weights(model, forms):
    """Quantizes it, and then gives its layers these forms in turn. All experts take the first."""
    inject_model(model, quantize="int8")
    weights = [p for p in model.parameters() if isinstance(p, QuantizedWeight)]
    for weight, form in zip(weights, itertools.cycle(forms)):
        empty = compact_weight(*(forms[0] if weight.dim() == 3 else form), weight.shape)
        weight.data = empty.copy_(weight.dequantize()).to(weight.dtype)
    return model


def assert_same_weights(model, expected):
    ours = dict(model.named_parameters())
    assert ours.keys() == dict(expected.named_parameters()).keys()
    for name, weight in expected.named_parameters():
        if isinstance(weight, QuantizedWeight):
            assert_same(ours[name], weight)


def form_of(weight):
    return weight.packing, weight.bits, weight.group_size


def assert_same(weight, expected):
    assert form_of(weight) == form_of(expected) and weight.shape == expected.shape
    assert torch.equal(weight.packed, expected.packed)
