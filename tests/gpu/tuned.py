"""Classes of shapes that between them have every configuration that tuning can choose."""

import torch

from opdeck.op_builder import Sample
from opdeck.ops.attention import triton as attention
from opdeck.ops.linear.packings.schemes import SCHEMES
from opdeck.ops.linear.triton import planar, products, tiled
from opdeck.ops.norm import triton as norm

OWNERS = {"attention": attention, "planes": planar.product, "compact": tiled.product, "norm": norm}
TUNERS = {name: owner.tuner for name, owner in OWNERS.items()}
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
Q4_K, Q6_K, Q8_0, IQ4_XS, INT5 = (
    tiled.Kind(bits, group_size, *map(int, SCHEMES[packing]))
    for bits, group_size, packing in (
        (4, 32, "offsets, multiples"),
        (6, 16, "signed, multiples"),
        (8, 32, "signed, float16"),
        (4, 32, "iq4, multiples"),
        (5, 32, "zero points, multiples"),
    )
)


def op_of(tuned):
    return "linear" if tuned in ("planes", "compact") else tuned


def real_classes():
    """At the sizes of a model such as Llama 3 8B."""
    for dtype, heads, kv_heads, size, is_masked in (
        (BF16, 32, 8, 128, True),
        (FP16, 12, 12, 64, False),
        (BF16, 8, 4, 256, True),
        (BF16, 71, 1, 64, True),
        (FP32, 32, 2, 128, True),
    ):
        yield "attention", attention.Shapes(dtype, heads, kv_heads, size, is_masked, 1, 4096)
    for inputs in (8, 32, 64, 1024):
        for dtype, format in ((BF16, (4, 32, BF16)), (FP16, (8, 4096, FP32))):
            yield "planes", products.Shapes(dtype, inputs, 4096, 4096, format, 132)
        for dtype, kinds in ((BF16, (Q4_K, Q6_K)), (FP16, (Q8_0, IQ4_XS, INT5))):
            yield "compact", products.Shapes(dtype, inputs, 4096, 4096, kinds, 132)
    yield "norm", norm.Shapes(BF16, True, (BF16, None), 4096, 4096)
    yield "norm", norm.Shapes(FP32, False, (FP32, FP32), 768, 4096)


def example(op, shapes):
    tuner = TUNERS[op]
    args = tuner.example(shapes, torch.Generator().manual_seed(0))
    return Sample(tuner.operator.name, args, str(shapes))
