from ._module import TableBatchedEmbedding
from ._sharded import ShardedTableBatchedEmbedding

__all__ = ["ShardedTableBatchedEmbedding", "TableBatchedEmbedding"]
