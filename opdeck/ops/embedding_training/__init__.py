"""Lookups in float tables, and their update. `opdeck.nn.TrainableEmbeddingBags` makes the calls."""

from . import reference as reference
from ._operators import EmbeddingTrainingBuilder
from ._operators import pool as pool
from ._operators import update as update

__all__ = ["EmbeddingTrainingBuilder"]
