"""The products of low-rank adapters."""

from .operators import LowRankBuilder

__all__ = ["LowRankBuilder"]
