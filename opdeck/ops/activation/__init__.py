"""The activations of feed-forward layers."""

from .functions import bias_activation, gated_silu, gelu
from .operators import ActivationBuilder

__all__ = ["ActivationBuilder", "bias_activation", "gated_silu", "gelu"]
