"""Sums over ranks, through shared memory when they are CPU processes on one host."""

from ._functions import all_reduce_sum
from ._functions import gather_dim as gather_dim
from ._functions import gather_last_dim as gather_last_dim
from ._functions import refuse_second_order as refuse_second_order
from ._functions import sum_and_scatter as sum_and_scatter
from ._operators import AllReduceBuilder

__all__ = ["AllReduceBuilder", "all_reduce_sum"]
