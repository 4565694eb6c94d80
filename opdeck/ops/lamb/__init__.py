"""LAMB (You et al., 2020) for many tensors in two passes."""

from .functions import lamb_
from .operators import LambBuilder

__all__ = ["LambBuilder", "lamb_"]
