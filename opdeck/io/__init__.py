"""Tensors to and from files, in the background."""

from .files import AsyncFiles, Transfer
from .memory import locked_empty

__all__ = ["AsyncFiles", "Transfer", "locked_empty"]
