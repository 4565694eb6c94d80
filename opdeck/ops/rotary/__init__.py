"""The rotary position embedding, fused with the split into heads."""

from .functions import split_rotary
from .operators import RotaryBuilder

__all__ = ["RotaryBuilder", "split_rotary"]
