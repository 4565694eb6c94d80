"""TorchRec's requests, results and collections, for `NamedEmbeddingBags`."""

from torch import Tensor
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor, KeyedTensor

from opdeck.embeddings.named import BagCollection, JaggedFeature, KeyedFeatures


class _TorchRec:
    def takes(self, kind: type) -> bool:
        return issubclass(kind, (KeyedJaggedTensor, EmbeddingBagCollection))

    def features_of(self, request: KeyedJaggedTensor) -> dict[str, JaggedFeature]:
        return {
            name: (jagged.values(), jagged.lengths(), jagged.weights_or_none())
            for name, jagged in request.to_dict().items()
        }

    def result_of(self, names: list[str], widths: list[int], pooled: Tensor) -> KeyedTensor:
        return KeyedTensor(names, widths, pooled)

    def bags_of(self, collection: EmbeddingBagCollection) -> BagCollection:
        configs = collection.embedding_bag_configs()
        return BagCollection(
            [collection.embedding_bags[config.name] for config in configs],
            [(name, table) for table, own in enumerate(configs) for name in own.feature_names],
            collection.is_weighted(),
        )


extension: KeyedFeatures = _TorchRec()
