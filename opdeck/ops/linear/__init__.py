"""Linear layers with int8 or int4 weights."""

from .functions import PackedWeight, pack_weight, quantized_linear
from .operators import LinearBuilder

__all__ = ["LinearBuilder", "PackedWeight", "pack_weight", "quantized_linear"]
