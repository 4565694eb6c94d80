"""Lookups in many embedding tables at once. `opdeck.nn.TableBatchedEmbedding` makes the call."""

from . import _traced as _traced  # defines an operator that exported programs call
from ._builder import EmbeddingBuilder
from ._layout import EmbeddingTable
from ._rows import dequantize_embedding_rows, fill_random_embedding_rows, quantize_embedding_rows

__all__ = [
    "EmbeddingBuilder",
    "EmbeddingTable",
    "dequantize_embedding_rows",
    "fill_random_embedding_rows",
    "quantize_embedding_rows",
]
