"""Asynchronous transfers between tensors and files."""

from opdeck._utils.pickles import pin_module

from .files import AsyncFiles, Transfer
from .memory import locked_empty

__all__ = ["AsyncFiles", "Transfer", "locked_empty"]

pin_module(__name__)
