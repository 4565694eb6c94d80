"""Linear layers with int8 or int4 weights."""

from .functions import pack_weight, quantized_linear
from .operators import LinearBuilder

__all__ = ["LinearBuilder", "pack_weight", "quantized_linear"]
