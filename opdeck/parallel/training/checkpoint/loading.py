"""Reads a checkpoint into copies, checks those, and only then changes the model."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from opdeck._migrations import checkpoint_version_1
from opdeck._utils.errors import is_interruption

from . import folder as folders
from . import optimizer as optimizers
from . import settings
from .format import (
    MODEL_PREFIX,
    VERSION,
    Extra,
    Notes,
    modules_by_name,
    on_any_number_of_ranks,
    parameter_names,
    stored_name,
    unquantized_state,
)
from .pickles import quantized_shards, read_pickle, read_shard
from .ranks import locally_on_every_rank, on_every_rank, on_the_first_rank, own_rank, world_size
from .rng_state import States, replica_of, restore_random_states

if TYPE_CHECKING:
    from torch.distributed.checkpoint.metadata import STORAGE_TYPES

    from .reader import PortableReader

_Shapes = Mapping[str, tuple[int, ...] | None]  # None where any will do


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> Extra | None:
    """Loads the folder's checkpoint, however it was sharded, and returns its `extra`.

    It returns None if there is none yet. After an error, nothing has changed.
    """
    import torch.distributed.checkpoint as dcp

    path = on_the_first_rank(lambda: folders.newest(Path(folder)))
    if path is None:
        return None
    notes, reader = locally_on_every_rank(lambda: _open(path))
    stored = reader.read_metadata().state_dict_metadata
    modules, entries = modules_by_name(model), unquantized_state(model)
    state = {stored_name(key): value for key, value in entries.items()}
    is_same_mesh = on_every_rank(lambda: replica_of(model)) == notes["replicas"]
    own, generators = locally_on_every_rank(lambda: _read_own(path, notes, modules, is_same_mesh))
    weights = locally_on_every_rank(lambda: _read_weights(path, notes, stored, model, state, own))

    tensors = {MODEL_PREFIX + key: _empty(value) for key, value in state.items() if key not in own}
    if notes["groups"] is None and optimizer in settings.table_optimizers(modules).values():
        optimizer = None
    if optimizer is not None:
        names = parameter_names(model, optimizer)
        optional = settings.stepping_tables(modules)
        optimizers.require_the_same_groups(path, notes, optimizer, names, optional)
        tensors.update(optimizers.empty_state(stored, optimizer, names))
    try:
        with on_any_number_of_ranks():
            dcp.load(tensors, storage_reader=reader)
    except dcp.CheckpointException as error:
        raise _damaged(path, next(iter(error.failures.values()))[0]) from None
    loaded = {key: own[key] if key in own else tensors[MODEL_PREFIX + key] for key in state}
    settings.require_the_same_rules(path, modules, state, loaded)

    if optimizer is not None:
        optimizer.load_state_dict(optimizers.joined_state(notes, tensors, names))
    if notes["settings"] is not None:
        settings.restore_settings(notes["settings"], modules)
    model.load_state_dict({key: loaded[stored_name(key)] for key in entries}, strict=False)
    for weight, values in weights:
        weight.data = values.to(weight.device)
    restore_random_states(model, generators)
    return notes["extra"]


def _open(path: Path) -> tuple[Notes, "PortableReader"]:
    """The ranks share the checksums out."""
    from .reader import PortableReader  # torch's module is slow to import

    with _naming_damage(path):
        notes = torch.load(path / folders.NOTES, map_location="cpu", weights_only=True)
        version = notes["version"]
    if version not in (1, VERSION):
        raise ValueError(
            f"{path} has format version {version}, and this opdeck reads up to {VERSION}"
        )
    with _naming_damage(path):
        if version == VERSION or (path / folders.CHECKSUMS).exists():
            folders.verify(path, own_rank(), world_size())
        reader = PortableReader(path)
        if version == 1:
            checkpoint_version_1.verify(path, reader.read_metadata(), own_rank(), world_size())
            notes |= checkpoint_version_1.MISSING_NOTES
    return notes, reader


def _read_own(
    path: Path, notes: Notes, modules: settings.Modules, is_same_mesh: bool
) -> tuple[dict[str, object], States]:
    """This rank's entries of the state dict, and its generators' states.

    Another mesh takes the first rank's entries, as DDP would. It takes only the states that all
    ranks had in common, since its replicas must not all draw one rank's numbers.
    """
    if notes["settings"] is not None:
        settings.require_the_same_placements(path, notes["settings"], modules, is_same_mesh)
    if notes["own"] is None:
        return {}, {}
    with _naming_damage(path):
        own, generators = read_pickle(path, notes["own"][own_rank() if is_same_mesh else 0])
    if not is_same_mesh:
        generators = {name: generators[name] for name in notes["common generators"] or ()}
    return own, generators


def _read_weights(
    path: Path,
    notes: Notes,
    stored: Mapping[str, "STORAGE_TYPES"],
    model: nn.Module,
    state: Mapping[str, object],
    own: Mapping[str, object],
) -> list[tuple[Tensor, Tensor]]:
    """Checks that the model fits, and returns each quantized weight with its stored values."""
    shards = {} if notes["quantized"] is None else quantized_shards(model)
    weights = notes["quantized"] or {}
    ours = {key: _shape(key, value) for key, value in state.items()}
    ours |= {f"{name} (quantized)": shard.shape for name, shard in shards.items()}
    theirs = {
        key.removeprefix(MODEL_PREFIX): getattr(about, "size", None)
        for key, about in stored.items()
        if key.startswith(MODEL_PREFIX)
    }
    theirs |= {key: _shape(key, value) for key, value in own.items()}
    theirs |= {f"{name} (quantized)": weight["shape"] for name, weight in weights.items()}
    _require_the_same(path, ours, theirs)
    with _naming_damage(path):
        return [(s.parameter, read_shard(path, s, weights[name])) for name, s in shards.items()]


def _empty(value: object) -> object:
    return torch.empty_like(value) if isinstance(value, Tensor) else value


def _shape(key: str, value: object) -> tuple[int, ...] | None:
    return value.shape if isinstance(value, Tensor) and not key.endswith("_extra_state") else None


def _require_the_same(path: Path, ours: _Shapes, theirs: _Shapes) -> None:
    if unmatched := ours.keys() ^ theirs.keys():
        key = min(unmatched)
        holder = "the model" if key in ours else "the checkpoint"
        raise ValueError(f"{path} is of another model: only {holder} has {key}")
    for key, shape in ours.items():
        if shape is not None and shape != theirs[key]:
            raise ValueError(
                f"{path} is of another model: its {key} has shape {list(theirs[key] or ())}, "
                f"not {list(shape)}"
            )


@contextlib.contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_interruption(error):
            raise
        raise _damaged(path, error) from None


def _damaged(path: Path, cause: BaseException) -> ValueError:
    if folders.newest(path.parent) != path:
        return ValueError(f"a save replaced {path} while it was loading: load it again")
    return ValueError(f"{path} is damaged: {cause}")
