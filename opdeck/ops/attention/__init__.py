"""Scaled dot-product attention, for many tokens or for one new one."""

from .functions import decode_attention, has_decoding_kernel, has_tiled_kernel, tiled_attention
from .operators import AttentionBuilder

__all__ = ["AttentionBuilder", "decode_attention", "tiled_attention"]
