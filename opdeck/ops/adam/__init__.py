"""Adam and AdamW for many tensors in one pass."""

from ._builder import AdamBuilder
from ._functions import adam_

__all__ = ["AdamBuilder", "adam_"]
