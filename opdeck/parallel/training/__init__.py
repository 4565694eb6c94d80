"""Data parallelism, clipping and checkpoints of a tensor-parallel model."""
