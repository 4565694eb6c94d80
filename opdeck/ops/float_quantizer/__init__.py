"""Quantization to small floats: fp8, fp6 and fp4 in groups, and the MX block formats."""

from .functions import FloatQuantizedTensor, dequantize_float, quantize_float
from .operators import FloatQuantizerBuilder

__all__ = ["FloatQuantizedTensor", "FloatQuantizerBuilder", "dequantize_float", "quantize_float"]
