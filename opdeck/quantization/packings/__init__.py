"""The ways to store a quantized matrix in a device's memory."""
