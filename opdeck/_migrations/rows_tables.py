"""The rows for embedding tables."""

# ruff: noqa: E501

ROWS = {
    "opdeck.nn._embedding._cached.CachedEmbeddingBags": "opdeck.nn:CachedEmbeddingBags",
    "opdeck.nn._embedding._module.TableBatchedEmbedding": "opdeck.nn:TableBatchedEmbedding",
    "opdeck.nn._embedding._named.NamedEmbeddingBags": "opdeck.nn:NamedEmbeddingBags",
    "opdeck.nn._embedding._plan.Plan": "opdeck._migrations.pickles.tables:Plan",
    "opdeck.nn._embedding._sharded.ShardedTableBatchedEmbedding": "opdeck.nn:ShardedTableBatchedEmbedding",
    "opdeck.nn._embedding._spread.ShardedTrainableEmbeddingBags": "opdeck._migrations.pickles.tables:ShardedTrainableEmbeddingBags",
    "opdeck.nn._embedding._trainable.RowOptimizer": "opdeck.nn:RowOptimizer",
    "opdeck.nn._embedding._trainable.TrainableEmbeddingBags": "opdeck._migrations.pickles.tables:TrainableEmbeddingBags",
    "opdeck.nn._embedding._trainable._Moments": "torch.nn:Module",
}
