"""Layer norm and RMS norm over the last dimension, alone or fused with a residual add."""

from .functions import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from .operators import NormBuilder

__all__ = ["NormBuilder", "add_layer_norm", "add_rms_norm", "layer_norm", "rms_norm"]
