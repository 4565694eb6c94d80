"""Attention on a paged KV cache, whose pages sequences may share."""

from .functions import paged_attention, write_pages
from .operators import PagedAttentionBuilder

__all__ = ["PagedAttentionBuilder", "paged_attention", "write_pages"]
