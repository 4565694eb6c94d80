"""Continuous batching of transformers' models."""

from .opening import open_batcher

__all__ = ["open_batcher"]
