"""State that a resume needs and the state dicts of embedding tables and adapters omit."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from opdeck._utils.extensions import ExtensionPoint
from opdeck.nn import (
    CachedEmbeddingBags,
    ShardedTableBatchedEmbedding,
    ShardedTrainableEmbeddingBags,
    TrainableEmbeddingBags,
)

from .format import Settings

Modules = Mapping[str, nn.Module]

_TRAINABLE_TABLES = (TrainableEmbeddingBags, CachedEmbeddingBags, ShardedTrainableEmbeddingBags)


class MergedAdapters(Protocol):
    """A library's layers that can merge adapters into their weights."""

    def merged_into(self, module: nn.Module) -> Sequence[str] | None:
        """The names of the module's merged adapters, or None if it is not an adapter layer."""

    def expect_merged(self, module: nn.Module, adapters: Sequence[str]) -> None:
        """Prepares the module for weights into which these adapters are already merged."""


_ADAPTERS: ExtensionPoint[MergedAdapters] = ExtensionPoint("checkpoint")


def table_optimizers(modules: Modules) -> dict[str, Optimizer]:
    tables = {n: module for n, module in modules.items() if isinstance(module, _TRAINABLE_TABLES)}
    return {name: each.optimizer for name, each in tables.items() if each.optimizer is not None}


def self_updating_parameters(modules: Modules) -> set[str]:
    """The names of parameters that update themselves. The user's optimizer may list them or not."""
    return {
        name
        for prefix, module in modules.items()
        if isinstance(module, TrainableEmbeddingBags) and module.optimizer is not None
        for name, _ in module.weights.named_parameters(f"{prefix}.weights".lstrip("."))
    }


def settings_of(modules: Modules) -> Settings:
    return {
        "tables": {name: each.state_dict() for name, each in table_optimizers(modules).items()},
        "placements": _placements(modules),
        "merged": _merged_adapters(modules),
    }


def require_the_same_placements(
    path: Path, stored: Settings, modules: Modules, is_same_mesh: bool
) -> None:
    for name, placement in _placements(modules).items():
        if placement != stored["placements"].get(name) or not is_same_mesh:
            raise ValueError(
                f"{path} holds the quantized tables {name!r} for other ranks or another placement"
            )


def restore_settings(stored: Settings, modules: Modules) -> None:
    """Call it before the weights are restored, since undoing a merge changes them."""
    for name, optimizer in table_optimizers(modules).items():
        if name in stored["tables"]:
            optimizer.load_state_dict(stored["tables"][name])
    for library in _ADAPTERS:
        for name, module in modules.items():
            if library.merged_into(module) is not None:
                library.expect_merged(module, stored["merged"].get(name, ()))


def _placements(modules: Modules) -> dict[str, tuple[int, ...]]:
    """Each sharded table's rank. A rank's state dict does not say which tables it holds."""
    kind = ShardedTableBatchedEmbedding
    return {name: each.placement for name, each in modules.items() if isinstance(each, kind)}


def _merged_adapters(modules: Modules) -> dict[str, list[str]]:
    return {
        name: list(merged)
        for library in _ADAPTERS
        for name, module in modules.items()
        if (merged := library.merged_into(module)) is not None
    }


def require_the_same_table_optimizers(
    path: Path, modules: Modules, own: Mapping[str, object], stored: Mapping[str, object]
) -> None:
    """Checks the tables' optimizers early. Their own check runs after other modules load."""
    for name, module in modules.items():
        key = f"{name}.format".lstrip(".")
        if isinstance(module, _TRAINABLE_TABLES):
            ours, theirs = own[key], stored[key]
            assert isinstance(ours, Tensor) and isinstance(theirs, Tensor)
            if ours.tolist() != theirs.tolist():
                raise ValueError(f"{path} does not match: its {key} is for another optimizer")
