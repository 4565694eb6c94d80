"""Tensors to and from files, in the background."""

from ._files import AsyncFiles, Transfer
from ._memory import locked_empty

__all__ = ["AsyncFiles", "Transfer", "locked_empty"]
