"""Quantization to small floats: fp8, fp6 and fp4 in groups, and the MX block formats."""

from . import _operators as operators  # noqa: F401 (for callers with a format of their own)
from ._functions import FloatQuantizedTensor, dequantize_float, quantize_float
from ._operators import FloatQuantizerBuilder

__all__ = ["FloatQuantizedTensor", "FloatQuantizerBuilder", "dequantize_float", "quantize_float"]
