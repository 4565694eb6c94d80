"""Adam and AdamW for many tensors in one pass."""

from ._functions import Update as Update
from ._functions import adam_
from ._operators import AdamBuilder

__all__ = ["AdamBuilder", "adam_"]
