"""Grouped quantization to 2, 4 or 8 bits."""

from .functions import dequantize, fake_quantize, fake_quantize_, quantize
from .operators import QuantizerBuilder
from .tensor import QuantizedTensor

__all__ = [
    "QuantizedTensor",
    "QuantizerBuilder",
    "dequantize",
    "fake_quantize",
    "fake_quantize_",
    "quantize",
]
