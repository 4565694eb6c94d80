"""The short convolution along the tokens, in state-space and linear-attention layers."""

from .functions import causal_conv
from .operators import CausalConvBuilder

__all__ = ["CausalConvBuilder", "causal_conv"]
