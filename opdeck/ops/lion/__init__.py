"""Lion (Chen et al., 2023) for many tensors in one pass."""

from .functions import lion_
from .operators import LionBuilder

__all__ = ["LionBuilder", "lion_"]
