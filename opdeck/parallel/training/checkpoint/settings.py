"""What a resume needs of some modules, and their state dicts leave out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from opdeck.nn import (
    CachedEmbeddingBags,
    ShardedTableBatchedEmbedding,
    ShardedTrainableEmbeddingBags,
    TrainableEmbeddingBags,
)

_TRAINABLE_TABLES = (TrainableEmbeddingBags, CachedEmbeddingBags, ShardedTrainableEmbeddingBags)
Modules = Mapping[str, nn.Module]


def table_optimizers(modules: Modules) -> dict[str, Optimizer]:
    tables = {n: module for n, module in modules.items() if isinstance(module, _TRAINABLE_TABLES)}
    return {name: each.optimizer for name, each in tables.items() if each.optimizer is not None}


def stepping_tables(modules: Modules) -> set[str]:
    """The names of parameters that step themselves, which another optimizer may list or not."""
    return {
        name
        for prefix, module in modules.items()
        if isinstance(module, TrainableEmbeddingBags) and module.optimizer is not None
        for name, _ in module.weights.named_parameters(f"{prefix}.weights".lstrip("."))
    }


def settings_of(modules: Modules) -> dict[str, Any]:
    return {
        "tables": {name: each.state_dict() for name, each in table_optimizers(modules).items()},
        "placements": _placements(modules),
        "merged": {name: list(merged) for name, merged in _merged_adapters(modules).items()},
    }


def require_the_same_placements(
    path: Path, stored: Mapping[str, Any], modules: Modules, is_same_mesh: bool
) -> None:
    for name, placement in _placements(modules).items():
        if placement != stored["placements"].get(name) or not is_same_mesh:
            raise ValueError(
                f"{path} holds the quantized tables {name!r} for other ranks or another placement"
            )


def restore_settings(stored: Mapping[str, Any], modules: Modules) -> None:
    """Call it before the weights are restored, since undoing a merge changes them."""
    for name, optimizer in table_optimizers(modules).items():
        if name in stored["tables"]:
            optimizer.load_state_dict(stored["tables"][name])
    for name, merged in _merged_adapters(modules).items():
        layer: Any = modules[name]
        if merged:  # so that the layer forgets the weights that it had before its own merge
            layer.unmerge()
        layer.merged_adapters = list(stored["merged"].get(name, ()))


def _placements(modules: Modules) -> dict[str, tuple[int, ...]]:
    """Each rank's state dict has only its own tables, and does not say which they are."""
    kind = ShardedTableBatchedEmbedding
    return {name: each.placement for name, each in modules.items() if isinstance(each, kind)}


def _merged_adapters(modules: Modules) -> dict[str, list[str]]:
    """A peft layer whose weight contains an adapter must know it, or it adds the adapter again."""
    lists = {name: vars(module).get("merged_adapters") for name, module in modules.items()}
    return {name: merged for name, merged in lists.items() if isinstance(merged, list)}


def require_the_same_rules(
    path: Path, modules: Modules, own: Mapping[str, Any], stored: Mapping[str, Any]
) -> None:
    """Tables refuse another optimizer's state dict, but only once other modules have changed."""
    for name, module in modules.items():
        key = f"{name}.format".lstrip(".")
        if isinstance(module, _TRAINABLE_TABLES) and own[key].tolist() != stored[key].tolist():
            raise ValueError(f"{path} is of another model: its {key} is of another optimizer")
