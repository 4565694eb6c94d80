"""Lookups in many embedding tables at once. `opdeck.nn.TableBatchedEmbedding` makes the call."""

import sys

from . import layout
from ._operators import EmbeddingBuilder
from ._operators import batch_size as batch_size
from ._operators import lookup as lookup
from ._operators import lookup_or_raise as lookup_or_raise
from .layout import EmbeddingTable
from .rows import dequantize_embedding_rows, fill_random_embedding_rows, quantize_embedding_rows

__all__ = [
    "EmbeddingBuilder",
    "EmbeddingTable",
    "dequantize_embedding_rows",
    "fill_random_embedding_rows",
    "quantize_embedding_rows",
]

sys.modules[f"{__name__}._layout"] = layout  # its name in the pickles of release bcdf629
