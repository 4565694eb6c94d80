"""Modules that run on opdeck's ops: norms, quantized linear layers and embedding tables."""

from opdeck._migrations import weight_pickles
from opdeck._utils.pickles import pin_module
from opdeck.embeddings.named import NamedEmbeddingBags
from opdeck.embeddings.serving.bag import QuantizedEmbeddingBag
from opdeck.embeddings.serving.sharded import ShardedTableBatchedEmbedding
from opdeck.embeddings.serving.table_batched import TableBatchedEmbedding
from opdeck.embeddings.training.caching.cached import CachedEmbeddingBags
from opdeck.embeddings.training.optimizer import RowOptimizer
from opdeck.embeddings.training.sharding.sharded import ShardedTrainableEmbeddingBags
from opdeck.embeddings.training.trainable import TrainableEmbeddingBags
from opdeck.quantization.weight import QuantizedWeight

from .layer_state import QuantizedLayerState
from .linear import QuantizedLinear
from .norm import LayerNorm, RMSNorm

__all__ = [
    "CachedEmbeddingBags",
    "LayerNorm",
    "NamedEmbeddingBags",
    "QuantizedEmbeddingBag",
    "QuantizedLayerState",
    "QuantizedLinear",
    "QuantizedWeight",
    "RMSNorm",
    "RowOptimizer",
    "ShardedTableBatchedEmbedding",
    "ShardedTrainableEmbeddingBags",
    "TableBatchedEmbedding",
    "TrainableEmbeddingBags",
]

pin_module(__name__)
weight_pickles.allow_with_weights_only()
