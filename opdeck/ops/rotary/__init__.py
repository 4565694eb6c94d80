"""The rotary position embedding, fused with the split into heads."""

from ._builder import RotaryBuilder  # first: it defines the operators
from ._functions import split_rotary

__all__ = ["RotaryBuilder", "split_rotary"]
