"""Products with int8 weights whose input has one step for each token."""

from .operators import PerTokenLinearBuilder

__all__ = ["PerTokenLinearBuilder"]
