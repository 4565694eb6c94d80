"""The linear operators on a GPU.

One program multiplies planes, and one, which is compiled for each scheme, multiplies tiles. Both
use tensor cores for any number of input rows. A 16-bit input takes one launch, and an fp32 one is
first rounded to int8. Fused projections of one scheme share a launch, as do a layer's experts. The
backward pass is torch's product on dequantized pieces of the weight.

Act-order weights and groups that are no multiple of 32 stay in plain tiles, unless they are
compact. Plain tiles always round their input.

On a T4 or an RDNA2 Radeon, `tl.dot` gets no tensor cores. There, up to 16 rows take a program with
no dot. More rows of a 16-bit input go to the vendor's fp16 product, with bf16 scaled to fit.
"""

from collections.abc import Iterator

from opdeck.op_builder import Sample

from . import planar, tiled
from .planar import planar_experts, planar_linear, planar_linears, planar_rows
from .tiled import (
    compact_device_experts,
    compact_device_linear,
    compact_device_linears,
    compact_experts,
    compact_linear,
    compact_linears,
    compact_rows,
    compact_transposed,
    expert_linear,
    quantized_linear,
    quantized_linears,
    transposed_linear,
    weight_rows,
)

__all__ = [
    "compact_device_experts",
    "compact_device_linear",
    "compact_device_linears",
    "compact_experts",
    "compact_linear",
    "compact_linears",
    "compact_rows",
    "compact_transposed",
    "expert_linear",
    "planar_experts",
    "planar_linear",
    "planar_linears",
    "planar_rows",
    "quantized_linear",
    "quantized_linears",
    "transposed_linear",
    "typical_calls",
    "weight_rows",
]


def typical_calls() -> Iterator[Sample]:
    yield from planar.typical_calls()
    yield from tiled.typical_calls()
