"""Layer norm and RMS norm over the last dimension, alone or with a residual add or a gate."""

from .functions import add_layer_norm, add_rms_norm, gated_rms_norm, layer_norm, rms_norm
from .operators import NormBuilder

__all__ = [
    "NormBuilder",
    "add_layer_norm",
    "add_rms_norm",
    "gated_rms_norm",
    "layer_norm",
    "rms_norm",
]
