"""The rows for quantized weights."""

_CONVERTERS = "opdeck._migrations.pickles.weights"

ROWS = {
    "opdeck.inject._head.QuantizedHead": f"{_CONVERTERS}:Head",
    "opdeck.nn._embedding._bag.QuantizedEmbeddingBag": "opdeck.nn:QuantizedEmbeddingBag",
    "opdeck.nn._experts.QuantizedExperts": f"{_CONVERTERS}:Experts",
    "opdeck.nn._linear.QuantizedEmbedding": f"{_CONVERTERS}:Embedding",
    "opdeck.nn._linear.QuantizedLinear": f"{_CONVERTERS}:Linear",
    "opdeck.nn._linear.QuantizedScaledEmbedding": f"{_CONVERTERS}:Embedding",
    "opdeck.nn._norm.LayerNorm": "opdeck.nn:LayerNorm",
    "opdeck.nn._norm.RMSNorm": "opdeck.nn:RMSNorm",
    "opdeck.nn._weight.QuantizedWeight": "opdeck.nn:QuantizedWeight",
    "opdeck.nn._weight._unpickled": "opdeck._migrations.weight_pickles:open_version_1",
    "opdeck.nn._weight_view.WeightView": f"{_CONVERTERS}:WeightView",
    "opdeck.ops.linear._functions.PackedWeight": f"{_CONVERTERS}:PackedWeight",
    "opdeck.ops.linear._layout.Layout": "opdeck.ops.linear.layout:Layout",
}
