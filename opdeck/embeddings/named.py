"""Lookups by feature name, in front of any module of pooled tables."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opdeck._utils.extensions import ExtensionPoint
from opdeck._utils.pickles import Versioned

from .serving.storage import LookupModule
from .training.trainable import TrainableEmbeddingBags
from .training.wrapper import TableWrapper

# Indices, each bag's length, and optionally per-sample weights.
JaggedFeature = tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Tensor | None]


class BagCollection(NamedTuple):
    bags: list[nn.EmbeddingBag]
    table_of: list[tuple[str, int]]  # each feature's name, and its bag
    is_weighted: bool


class KeyedRequest(Protocol):
    """A library's own container of named features."""

    def keys(self) -> list[str]: ...


class KeyedResult(Protocol):
    def to_dict(self) -> dict[str, Tensor]: ...


class KeyedFeatures(Protocol):
    """A library that has types of its own for requests, results and collections of bags."""

    def takes(self, kind: type) -> bool: ...

    def features_of(self, request: KeyedRequest) -> Mapping[str, JaggedFeature]: ...

    def result_of(self, names: list[str], widths: list[int], pooled: Tensor) -> KeyedResult: ...

    def bags_of(self, collection: nn.Module) -> BagCollection: ...


_LIBRARIES = ExtensionPoint[KeyedFeatures]("keyed_features")


class NamedEmbeddingBags(Versioned, nn.Module):
    """Looks up features by name, and can replace TorchRec's `EmbeddingBagCollection`.

    Args:
        tables: Any of opdeck's modules of tables, with sum or mean pooling. It becomes the
            attribute `tables`, which may be replaced by the sharded or quantized form of the same
            tables.
        names: A distinct name for each feature, in the order of `feature_table_map`.
        weighted: If false, per-sample weights in a request are ignored.
    """

    def __init__(
        self,
        tables: LookupModule | TrainableEmbeddingBags | TableWrapper,
        names: Sequence[str],
        *,
        weighted: bool = True,
    ) -> None:
        super().__init__()
        if isinstance(names, str) or len(set(names)) != len(names):
            raise ValueError(f"names must be a list with no name twice, not {names!r}")
        plan = tables._plan
        if plan.pooling == "none" or len(names) != len(plan.feature_table_map):
            count = len(plan.feature_table_map)
            raise ValueError(f"the tables must pool, and their {count} features need a name each")
        self.tables, self.names = tables, list(names)
        self._is_weighted, self._widths = weighted, plan.widths

    @classmethod
    def from_torchrec(cls, collection: nn.Module, **options: Any) -> "NamedEmbeddingBags":
        """Copy a TorchRec `EmbeddingBagCollection` into `TrainableEmbeddingBags`.

        Its tables must all have the same pooling, and no feature may use two of them.

        Args:
            collection: The module to copy.
            **options: Those of `TrainableEmbeddingBags`, of which `optimizer` is required.
        """
        bags, table_of, is_weighted = _library_of(type(collection)).bags_of(collection)
        tables = TrainableEmbeddingBags.from_float(
            bags, feature_table_map=[table for _, table in table_of], **options
        )
        return cls(tables, [name for name, _ in table_of], weighted=is_weighted)

    def forward(
        self, features: Mapping[str, JaggedFeature] | KeyedRequest
    ) -> dict[str, Tensor] | KeyedResult:
        """Pool each feature's bags. Features with other names are ignored.

        Args:
            features: A mapping from each name to `(indices, lengths)` or
                `(indices, lengths, weights)`, where `lengths` has the size of each example's bag.
                It may also be TorchRec's `KeyedJaggedTensor`.

        Returns:
            A dict of `[batch, width]` tensors, or a `KeyedTensor` for a `KeyedJaggedTensor`.
        """
        if isinstance(features, Mapping):
            return dict(zip(self.names, self._pool(features).split(self._widths, 1), strict=True))
        library = _library_of(type(features))
        pooled = self._pool(library.features_of(features))
        return library.result_of(self.names, self._widths, pooled)

    def _pool(self, features: Mapping[str, JaggedFeature]) -> Tensor:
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
            for kind, values in (("indices", own), ("weights", scales)):
                if values is not None and len(values) != total:
                    raise ValueError(
                        f"the lengths of {name!r} add up to {total}, "
                        f"but it has {len(values)} {kind}"
                    )
        scales = None
        if self._is_weighted and any(own is not None for own in weights):
            pairs = zip(weights, indices, strict=True)
            scales = torch.cat([torch.ones_like(i).float() if w is None else w for w, i in pairs])
        return self.tables(torch.cat(indices), F.pad(sizes.flatten().cumsum(0), (1, 0)), scales)


_libraries_by_type: dict[type, KeyedFeatures] = {}


def _library_of(kind: type) -> KeyedFeatures:
    if kind not in _libraries_by_type:
        library = next((each for each in _LIBRARIES if each.takes(kind)), None)
        if library is None:
            raise TypeError(
                "a request must be a mapping or TorchRec's KeyedJaggedTensor, and a collection "
                f"its EmbeddingBagCollection, not {kind.__name__}"
            )
        _libraries_by_type[kind] = library
    return _libraries_by_type[kind]
