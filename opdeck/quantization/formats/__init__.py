"""Turns quantized weights into files' tensors and back, with one module for each format."""
