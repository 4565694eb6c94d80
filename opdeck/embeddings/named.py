"""Requests by the features' names, for any of the modules of tables."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .training.trainable import TrainableEmbeddingBags


class NamedEmbeddingBags(nn.Module):
    """Names the features of `tables`, which must pool. `weighted=False` ignores any weights.

    It takes a mapping from names to `(indices, lengths)` or `(indices, lengths, weights)` and gives
    a dict, or takes TorchRec's `KeyedJaggedTensor` and gives its `KeyedTensor`. `tables` may be
    replaced, by the sharded or the quantized module for instance.
    """

    def __init__(self, tables: nn.Module, names: Sequence[str], *, weighted: bool = True) -> None:
        super().__init__()
        if isinstance(names, str) or len(set(names)) != len(names):
            raise ValueError(f"names must be a list with no name twice, not {names!r}")
        layout: Any = getattr(tables, "_outline", getattr(tables, "_host", tables))
        if layout.pooling == "none" or len(names) != len(layout.feature_table_map):
            count = len(layout.feature_table_map)
            raise ValueError(f"the tables must pool, and their {count} features need a name each")
        shapes = layout.tables if hasattr(layout, "tables") else [t.shape for t in layout.weights]
        self.tables, self.names, self._is_weighted = tables, list(names), weighted
        self._widths = [shapes[table][1] for table in layout.feature_table_map]

    @classmethod
    def from_torchrec(cls, collection: Any, **options: Any) -> "NamedEmbeddingBags":
        """Copies an `EmbeddingBagCollection` into `TrainableEmbeddingBags` with these options."""
        configs = collection.embedding_bag_configs()
        pairs = [(t, name) for t, config in enumerate(configs) for name in config.feature_names]
        bags = [collection.embedding_bags[config.name] for config in configs]
        tables = TrainableEmbeddingBags.from_float(
            bags, feature_table_map=[table for table, _ in pairs], **options
        )
        return cls(tables, [name for _, name in pairs], weighted=collection.is_weighted())

    def forward(self, features: Any) -> Any:
        is_keyed = not isinstance(features, Mapping)
        if is_keyed:
            features = {
                name: (jagged.values(), jagged.lengths(), jagged.weights_or_none())
                for name, jagged in features.to_dict().items()
            }
        if missing := [name for name in self.names if name not in features]:
            raise KeyError(f"the request lacks the features {missing}")
        parts = [(*features[name], None)[:3] for name in self.names]
        indices, lengths, weights = zip(*parts, strict=True)
        if any(own.shape != lengths[0].shape or own.dim() != 1 for own in lengths):
            raise ValueError("every feature needs a vector of lengths, all for one batch")
        sizes = torch.stack(lengths)
        for name, own, total, scales in zip(
            self.names, indices, sizes.sum(1).tolist(), weights, strict=True
        ):
            if len(own) != total or (scales is not None and len(scales) != total):
                raise ValueError(
                    f"the lengths of {name!r} add up to {total}, which is not its size"
                )
        scales = None
        if self._is_weighted and any(own is not None for own in weights):
            pairs = zip(weights, indices, strict=True)
            scales = torch.cat([torch.ones_like(i).float() if w is None else w for w, i in pairs])
        result: Tensor = self.tables(
            torch.cat(indices), F.pad(sizes.flatten().cumsum(0), (1, 0)), scales
        )
        if is_keyed:
            torchrec: Any = importlib.import_module("torchrec.sparse.jagged_tensor")
            return torchrec.KeyedTensor(self.names, self._widths, result)
        return dict(zip(self.names, result.split(self._widths, 1), strict=True))
