"""Grouped quantization to 2, 4 or 8 bits."""

from . import _operators as operators  # noqa: F401 (for callers with a grid of their own)
from . import reference as reference
from ._functions import dequantize, fake_quantize, fake_quantize_, quantize
from ._operators import QuantizerBuilder
from ._tensor import QuantizedTensor

__all__ = [
    "QuantizedTensor",
    "QuantizerBuilder",
    "dequantize",
    "fake_quantize",
    "fake_quantize_",
    "quantize",
]
