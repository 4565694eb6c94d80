"""Grouped quantization to 2, 4 or 8 bits."""

from ._builder import QuantizerBuilder  # first: it defines the operators
from ._functions import dequantize, fake_quantize, fake_quantize_, quantize
from ._tensor import QuantizedTensor

__all__ = [
    "QuantizedTensor",
    "QuantizerBuilder",
    "dequantize",
    "fake_quantize",
    "fake_quantize_",
    "quantize",
]
