"""Grouped quantization to 2, 4 or 8 bits."""

from .functions import QuantizedTensor, dequantize, fake_quantize, fake_quantize_, quantize
from .operators import QuantizerBuilder

__all__ = [
    "QuantizedTensor",
    "QuantizerBuilder",
    "dequantize",
    "fake_quantize",
    "fake_quantize_",
    "quantize",
]
