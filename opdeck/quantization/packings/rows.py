"""Moved to the linear op."""

from opdeck.ops.linear.operators import linear_on_rows as linear
from opdeck.ops.linear.rows import pack, read, unpack

__all__ = ["linear", "pack", "read", "unpack"]
