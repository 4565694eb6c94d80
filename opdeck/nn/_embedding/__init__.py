from ._bag import QuantizedEmbeddingBag as QuantizedEmbeddingBag
from ._cached import CachedEmbeddingBags
from ._module import TableBatchedEmbedding
from ._named import NamedEmbeddingBags
from ._sharded import ShardedTableBatchedEmbedding
from ._spread import ShardedTrainableEmbeddingBags
from ._trainable import TrainableEmbeddingBags

__all__ = [
    "CachedEmbeddingBags",
    "NamedEmbeddingBags",
    "ShardedTableBatchedEmbedding",
    "ShardedTrainableEmbeddingBags",
    "TableBatchedEmbedding",
    "TrainableEmbeddingBags",
]
