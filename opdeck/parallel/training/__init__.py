"""Replicas, clipping and the full state of a tensor-parallel model."""
