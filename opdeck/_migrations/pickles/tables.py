"""Turns earlier releases' pickles of embedding tables into today's objects."""

from torch import nn

from opdeck._utils.pickles import Versioned, with_version
from opdeck.embeddings.training import sharded, trainable


class Plan(dict[str, object]):
    """Serving modules now pickle their plan as a dict of its fields."""

    def __setstate__(self, fields: dict[str, object]) -> None:
        self.update(fields)


class TrainableEmbeddingBags(trainable.TrainableEmbeddingBags):
    """In 47f9230, `updates` alone said whether tables with an optimizer were frozen."""

    def __setstate__(self, state: dict[str, object]) -> None:
        del state["_is_one_shard"]
        _become(self, trainable.TrainableEmbeddingBags, state)
        if self.optimizer is not None:
            self.weights.requires_grad_(self.updates.requires_grad)


class ShardedTrainableEmbeddingBags(sharded.ShardedTrainableEmbeddingBags):
    """47f9230 pickled each rank's shards with their routes, and an optimizer for each module."""

    def __setstate__(self, state: dict[str, object]) -> None:
        columns = state.pop("_columns")
        assert isinstance(columns, list)
        for derived in ("_arrays", "_width", "_local_features", "_first_ranks", "_part_rows"):
            del state[derived]
        state["_whole"], state["_local"] = state.pop("_outline"), state.pop("_inner")
        state |= {"_ranks": len(columns), "_was_trained": True}
        _become(self, sharded.ShardedTrainableEmbeddingBags, state)
        assert self.optimizer
        self._whole.optimizer = self.optimizer
        self.optimizer.param_groups[0]["params"] = [self.updates]


def _become(module: nn.Module, kind: type[Versioned], state: dict[str, object]) -> None:
    module.__class__ = kind  # type: ignore[assignment]
    module.__setstate__(with_version(state, kind._PICKLE_VERSION))
