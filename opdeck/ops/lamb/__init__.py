"""LAMB (You et al., 2020) for many tensors in two passes."""

from .functions import check_ratios as check_ratios
from .functions import lamb_
from .operators import OPERATORS as OPERATORS
from .operators import LambBuilder

__all__ = ["LambBuilder", "lamb_"]
