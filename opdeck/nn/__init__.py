"""Modules over opdeck's ops."""

from ._embedding import ShardedTableBatchedEmbedding, TableBatchedEmbedding
from ._linear import QuantizedLinear
from ._norm import LayerNorm, RMSNorm

__all__ = [
    "LayerNorm",
    "QuantizedLinear",
    "RMSNorm",
    "ShardedTableBatchedEmbedding",
    "TableBatchedEmbedding",
]
