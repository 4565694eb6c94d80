"""Fits quantized and tensor-parallel models to `Trainer`."""
