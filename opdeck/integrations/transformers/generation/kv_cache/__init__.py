"""The state that a model keeps from step to step: in its own cache, or preallocated for a graph.

A cache of any class is treated as a tree (`tree`), whose tensors `contents` sorts by what a step
does to them. `preallocated.KVCache` holds them at fixed sizes. Each step runs on a copy of the
tree, which is compared afterwards: a replaced tensor is copied back, and a changed size or Python
value rules the graph out.
"""

from .contents import cache_obstacle, keeps_each_token, layout, length_of, split_cache
from .dry_runs import checkpoint, dry_run_copy
from .loan import Loan
from .preallocated import KVCache

__all__ = [
    "KVCache",
    "Loan",
    "cache_obstacle",
    "checkpoint",
    "dry_run_copy",
    "keeps_each_token",
    "layout",
    "length_of",
    "split_cache",
]
