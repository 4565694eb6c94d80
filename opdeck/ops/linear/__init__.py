"""Linear layers with int8 or int4 weights."""

from ._builder import LinearBuilder  # first: it defines the operators
from ._functions import PackedWeight, pack_weight, quantized_linear

__all__ = ["LinearBuilder", "PackedWeight", "pack_weight", "quantized_linear"]
