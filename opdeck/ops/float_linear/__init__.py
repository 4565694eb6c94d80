"""Float products that give a row the same bits in any batch."""

from .operators import FloatLinearBuilder

__all__ = ["FloatLinearBuilder"]
