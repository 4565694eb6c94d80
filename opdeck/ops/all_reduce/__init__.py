"""Sums over ranks, through shared memory when they are CPU processes on one host."""

from ._builder import AllReduceBuilder
from ._functions import all_reduce_sum

__all__ = ["AllReduceBuilder", "all_reduce_sum"]
