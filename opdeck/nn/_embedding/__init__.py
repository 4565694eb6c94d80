from ._cached import CachedEmbeddingBags
from ._module import TableBatchedEmbedding
from ._sharded import ShardedTableBatchedEmbedding
from ._spread import ShardedTrainableEmbeddingBags
from ._trainable import TrainableEmbeddingBags

__all__ = [
    "CachedEmbeddingBags",
    "ShardedTableBatchedEmbedding",
    "ShardedTrainableEmbeddingBags",
    "TableBatchedEmbedding",
    "TrainableEmbeddingBags",
]
