"""Products of int8 weights and activations that are quantized per token, for encoders."""

from .operators import PerTokenLinearBuilder

__all__ = ["PerTokenLinearBuilder"]
