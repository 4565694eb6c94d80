"""The rows for embedding tables."""

# ruff: noqa: E501

ROWS = {
    "opdeck.nn._embedding._bag.QuantizedEmbeddingBag": "opdeck.embeddings.serving.bag:QuantizedEmbeddingBag",
    "opdeck.nn._embedding._module.TableBatchedEmbedding": "opdeck.embeddings.serving.table_batched:TableBatchedEmbedding",
    "opdeck.nn._embedding._named.NamedEmbeddingBags": "opdeck.embeddings.named:NamedEmbeddingBags",
    "opdeck.nn._embedding._plan.Plan": "opdeck.embeddings.plan:Plan",
    "opdeck.nn._embedding._spread.ShardedTrainableEmbeddingBags": "opdeck.embeddings.training.sharded:ShardedTrainableEmbeddingBags",
    "opdeck.nn._embedding._trainable.RowOptimizer": "opdeck.embeddings.training.trainable:RowOptimizer",
    "opdeck.nn._embedding._trainable.TrainableEmbeddingBags": "opdeck.embeddings.training.trainable:TrainableEmbeddingBags",
    "opdeck.nn._embedding._trainable._Moments": "opdeck.embeddings.training.trainable:_Moments",
    "opdeck.ops.embedding._layout.EmbeddingTable": "opdeck.ops.embedding.layout:EmbeddingTable",
}
