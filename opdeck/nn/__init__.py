"""Modules over opdeck's ops."""

from ._embedding import ShardedTableBatchedEmbedding, TableBatchedEmbedding
from ._norm import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "RMSNorm", "ShardedTableBatchedEmbedding", "TableBatchedEmbedding"]
