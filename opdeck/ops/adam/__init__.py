"""Adam and AdamW for many tensors in one pass."""

from ._builder import AdamBuilder

__all__ = ["AdamBuilder"]
