"""The rows for the ops' own classes."""

ROWS = {
    "opdeck.ops.quantizer._tensor.QuantizedTensor": "opdeck.ops.quantizer.tensor:QuantizedTensor"
}
