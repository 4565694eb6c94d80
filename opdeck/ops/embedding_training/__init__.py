"""Lookups in float tables, and their update. `opdeck.nn.TrainableEmbeddingBags` makes the calls."""

from .operators import EmbeddingTrainingBuilder

__all__ = ["EmbeddingTrainingBuilder"]
