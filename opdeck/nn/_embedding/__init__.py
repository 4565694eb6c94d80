from ._module import TableBatchedEmbedding
from ._sharded import ShardedTableBatchedEmbedding
from ._trainable import TrainableEmbeddingBags

__all__ = ["ShardedTableBatchedEmbedding", "TableBatchedEmbedding", "TrainableEmbeddingBags"]
