"""Adam and AdamW for many tensors in one pass."""

from .functions import adam_
from .operators import AdamBuilder

__all__ = ["AdamBuilder", "adam_"]
