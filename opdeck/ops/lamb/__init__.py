"""LAMB (You et al., 2020) for many tensors in two passes."""

from .functions import check_ratios, lamb_
from .operators import OPERATORS, LambBuilder

__all__ = ["LambBuilder", "lamb_"]
