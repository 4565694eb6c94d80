"""The rows for quantized weights."""

ROWS = {
    "opdeck.inject._head.QuantizedHead": "opdeck.inject.quantize.head:QuantizedHead",
    "opdeck.nn._experts.QuantizedExperts": "opdeck.nn.experts:QuantizedExperts",
    "opdeck.nn._linear.QuantizedEmbedding": "opdeck.nn.linear:QuantizedEmbedding",
    "opdeck.nn._linear.QuantizedLinear": "opdeck.nn.linear:QuantizedLinear",
    "opdeck.nn._norm.LayerNorm": "opdeck.nn.norm:LayerNorm",
    "opdeck.nn._weight._unpickled": "opdeck.quantization.weight:_unpickled",
    "opdeck.nn._weight_view.WeightView": "opdeck.quantization.weight:WeightView",
    "opdeck.ops.linear._functions.PackedWeight": "opdeck.ops.linear.functions:PackedWeight",
    "opdeck.ops.linear._layout.Layout": "opdeck.ops.linear.layout:Layout",
}
