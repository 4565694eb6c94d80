"""Attention for one new token over a cache of keys and values."""

from ._builder import AttentionBuilder  # first: it defines the operators
from ._functions import decode_attention

__all__ = ["AttentionBuilder", "decode_attention"]
