"""The linear operators on a GPU."""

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
