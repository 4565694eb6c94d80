"""Whatever a model keeps from step to step: preallocated for a graph, or in its own cache."""

from .contents import cache_obstacle, halves, keeps_each_token, layout, length_of
from .loan import Loan
from .preallocated import KVCache
from .trials import checkpoint, unchanging

__all__ = [
    "KVCache",
    "Loan",
    "cache_obstacle",
    "checkpoint",
    "halves",
    "keeps_each_token",
    "layout",
    "length_of",
    "unchanging",
]
