"""Lookups in many embedding tables at once. `opdeck.nn.TableBatchedEmbedding` makes the call."""

from .functions import (
    dequantize_embedding_rows,
    fill_random_embedding_rows,
    quantize_embedding_rows,
)
from .layout import EmbeddingTable
from .operators import EmbeddingBuilder

__all__ = [
    "EmbeddingBuilder",
    "EmbeddingTable",
    "dequantize_embedding_rows",
    "fill_random_embedding_rows",
    "quantize_embedding_rows",
]
