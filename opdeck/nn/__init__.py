"""Modules over opdeck's ops."""

import sys

from . import _weight, _weight_ops  # noqa: F401 (the second fills the first's table)
from ._embedding import (
    CachedEmbeddingBags,
    NamedEmbeddingBags,
    ShardedTableBatchedEmbedding,
    ShardedTrainableEmbeddingBags,
    TableBatchedEmbedding,
    TrainableEmbeddingBags,
)
from ._embedding import QuantizedEmbeddingBag as QuantizedEmbeddingBag
from ._experts import QuantizedExperts as QuantizedExperts
from ._linear import QuantizedEmbedding as QuantizedEmbedding
from ._linear import QuantizedLinear
from ._linear import QuantizedScaledEmbedding as QuantizedScaledEmbedding
from ._merging import checksum as checksum
from ._merging import keeping_small_changes as keeping_small_changes
from ._merging import with_small_changes as with_small_changes
from ._module import QuantizedModule as QuantizedModule
from ._module import set_class as set_class
from ._module import state_keys as state_keys
from ._module import with_weights as with_weights
from ._norm import LayerNorm, RMSNorm
from ._weight import QuantizedWeight
from ._weight import as_weight as as_weight
from ._weight import codes_of as codes_of
from ._weight import from_codes as from_codes
from ._weight import from_tiles as from_tiles
from ._weight import multiply as multiply
from ._weight import multiply_together as multiply_together

__all__ = [
    "CachedEmbeddingBags",
    "LayerNorm",
    "NamedEmbeddingBags",
    "QuantizedLinear",
    "QuantizedWeight",
    "RMSNorm",
    "ShardedTableBatchedEmbedding",
    "ShardedTrainableEmbeddingBags",
    "TableBatchedEmbedding",
    "TrainableEmbeddingBags",
]

sys.modules[f"{__name__}._weight_view"] = _weight  # its name in the pickles of release bcdf629
