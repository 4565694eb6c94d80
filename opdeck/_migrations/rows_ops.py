"""The rows for the classes and functions of `opdeck.ops`, all of which kept their names."""

_EMBEDDING_FUNCTIONS = (
    "dequantize_embedding_rows",
    "fill_random_embedding_rows",
    "quantize_embedding_rows",
)
_NAMES_BY_OLD_MODULE = {
    "activation._functions": ("gated_silu",),
    "adam._functions": ("adam_",),
    "all_reduce._functions": ("all_reduce_sum",),
    "attention._functions": ("decode_attention",),
    "embedding._layout": ("EmbeddingTable",),
    "embedding._rows": _EMBEDDING_FUNCTIONS,
    "embedding.layout": ("EmbeddingTable",),
    "embedding.rows": _EMBEDDING_FUNCTIONS,
    "float_quantizer._functions": ("FloatQuantizedTensor", "dequantize_float", "quantize_float"),
    "linear._functions": ("pack_weight", "quantized_linear"),
    "norm._functions": ("add_layer_norm", "add_rms_norm", "layer_norm", "rms_norm"),
    "quantizer._functions": ("dequantize", "fake_quantize", "fake_quantize_", "quantize"),
    "quantizer._tensor": ("QuantizedTensor",),
    "rotary._functions": ("split_rotary",),
}

ROWS = {
    f"opdeck.ops.{module}.{name}": f"opdeck.ops:{name}"
    for module, names in _NAMES_BY_OLD_MODULE.items()
    for name in names
}
