"""Modules over opdeck's ops."""

from ._norm import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "RMSNorm"]
