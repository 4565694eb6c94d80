"""Modules over opdeck's ops."""

from opdeck._utils.public import pin_module
from opdeck.embeddings.named import NamedEmbeddingBags
from opdeck.embeddings.serving.sharded import ShardedTableBatchedEmbedding
from opdeck.embeddings.serving.table_batched import TableBatchedEmbedding
from opdeck.embeddings.training.cached import CachedEmbeddingBags
from opdeck.embeddings.training.sharded import ShardedTrainableEmbeddingBags
from opdeck.embeddings.training.trainable import TrainableEmbeddingBags
from opdeck.quantization import weight_ops  # noqa: F401 (it registers the weight's operators)
from opdeck.quantization.weight import QuantizedWeight

from .linear import QuantizedLinear
from .norm import LayerNorm, RMSNorm

__all__ = [
    "CachedEmbeddingBags",
    "LayerNorm",
    "NamedEmbeddingBags",
    "QuantizedLinear",
    "QuantizedWeight",
    "RMSNorm",
    "ShardedTableBatchedEmbedding",
    "ShardedTrainableEmbeddingBags",
    "TableBatchedEmbedding",
    "TrainableEmbeddingBags",
]

pin_module(__name__)
