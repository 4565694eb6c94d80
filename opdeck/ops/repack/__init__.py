"""Rows of bit-packed blocks, as a file has them, repacked into tiles."""

from .operators import RepackBuilder

__all__ = ["RepackBuilder"]
