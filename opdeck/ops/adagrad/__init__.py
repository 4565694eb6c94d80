"""Adagrad for many tensors in one pass."""

from .functions import adagrad_
from .operators import AdagradBuilder

__all__ = ["AdagradBuilder", "adagrad_"]
