"""Scaled dot-product attention, for many tokens or for one new one."""

from .functions import decode_attention, tiled_attention
from .functions import has_decoding_kernel as has_decoding_kernel
from .functions import has_tiled_kernel as has_tiled_kernel
from .operators import AttentionBuilder

__all__ = ["AttentionBuilder", "decode_attention", "tiled_attention"]
