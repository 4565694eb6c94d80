"""Sums over ranks, through shared memory when they are CPU processes on one host."""

from .functions import all_reduce_sum
from .operators import AllReduceBuilder

__all__ = ["AllReduceBuilder", "all_reduce_sum"]
