"""A batch-invariant float matrix product: a row's result is bitwise the same in any batch."""

from .operators import FloatLinearBuilder

__all__ = ["FloatLinearBuilder"]
