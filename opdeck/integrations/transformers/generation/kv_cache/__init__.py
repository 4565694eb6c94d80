"""Whatever a model keeps from step to step: preallocated for a graph, or in its own cache."""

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
