"""Classes of shapes that between them have every configuration that tuning can choose."""

import torch

from opdeck.op_builder import Sample
from opdeck.ops.attention import triton as attention
from opdeck.ops.linear.layout import Layout
from opdeck.ops.linear.triton import planar
from opdeck.ops.norm import triton as norm

TUNERS = {"attention": attention.tuner, "linear": planar.tuner, "norm": norm.tuner}
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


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
        for dtype, bits, group_size, grid in ((BF16, 4, 32, BF16), (FP16, 8, 4096, FP32)):
            layout = Layout(4096, 4096, bits, group_size)
            yield "linear", planar.Shapes(dtype, inputs, layout, grid, 132)
    yield "norm", norm.Shapes(BF16, True, (BF16, None), 4096, 4096)
    yield "norm", norm.Shapes(FP32, False, (FP32, FP32), 768, 4096)


def example(op, shapes):
    tuner = TUNERS[op]
    args = tuner.example(shapes, torch.Generator().manual_seed(0))
    return Sample(tuner.operator.name, args, str(shapes))
