"""Scaled dot-product attention, for many tokens or for one new one."""

from .functions import decode_attention, tiled_attention
from .operators import AttentionBuilder

__all__ = ["AttentionBuilder", "decode_attention", "tiled_attention"]
