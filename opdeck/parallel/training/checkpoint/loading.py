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
    Manifest,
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

_Shapes = Mapping[str, tuple[int, ...] | None]  # None where any shape is allowed

# By a file that each of them holds.
_OTHER_CHECKPOINTS = {
    "trainer_state.json": "Trainer.train(resume_from_checkpoint=...)",
    "random_states_0.pkl": "Accelerator.load_state",
    ".metadata": "torch.distributed.checkpoint.load",
}


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> Extra | None:
    """Restores a model, an optimizer and the random state from what `save_checkpoint` wrote.

    Every rank must call it. The checkpoint may come from another operating system. It contains
    pickles, so load only checkpoints that you trust.

    On another mesh than the one that saved it:

    - Parameters, optimizer state and trainable embedding tables are resharded.
    - Quantized weights keep their codes, but a shard that ends inside a block of 32 codes is
      requantized to int8.
    - 8-bit optimizer state and sharded quantized tables cannot be loaded.
    - Buffers that differed between ranks, and modules' extra state, take rank 0's values.
    - A random number generator is restored only if all ranks had it in the same state.

    An adapter that was saved merged stays merged. Unmerging it subtracts it, which rounds a
    quantized weight once more.

    A checkpoint of format version 1 holds no quantized weights or random state, and leaves those
    unchanged. To resume one on exactly the same int4 weights, load the model from a folder that was
    saved with it, since `quantize="int4"` has rounded differently in earlier releases.

    Args:
        folder: The folder that was given to `save_checkpoint`.
        model: The model to load into. It may be sharded over any number of ranks, or not at all.
        optimizer: If given, it must have the same parameter groups as the saved one. It takes the
            saved hyperparameters. As in torch, nothing checks that its algorithm is the same.

    Returns:
        The saved `extra`, which is an empty dict if none was given, or None if the folder holds no
        checkpoint.

    Raises:
        ValueError: On every rank, if the checkpoint is damaged or does not match the model or the
            optimizer's parameter groups. Nothing has changed then.
    """
    import torch.distributed.checkpoint as dcp

    path = on_the_first_rank(lambda: _find(Path(folder)))
    if path is None:
        return None
    manifest, reader = locally_on_every_rank(lambda: _open(path))
    stored = reader.read_metadata().state_dict_metadata
    modules, entries = modules_by_name(model), unquantized_state(model)
    state = {stored_name(key): value for key, value in entries.items()}
    is_same_mesh = on_every_rank(lambda: replica_of(model)) == manifest["replicas"]
    own, generators = locally_on_every_rank(
        lambda: _read_own(path, manifest, modules, is_same_mesh)
    )
    weights = locally_on_every_rank(
        lambda: _read_weights(path, manifest, stored, model, state, own)
    )

    tensors = {MODEL_PREFIX + key: _empty(value) for key, value in state.items() if key not in own}
    if manifest["groups"] is None and optimizer in settings.table_optimizers(modules).values():
        optimizer = None
    if optimizer is not None:
        names = parameter_names(model, optimizer)
        optional = settings.self_updating_parameters(modules)
        optimizers.require_the_same_groups(path, manifest, optimizer, names, optional)
        tensors.update(optimizers.empty_state(stored, optimizer, names))
    try:
        with on_any_number_of_ranks():
            dcp.load(tensors, storage_reader=reader)
    except dcp.CheckpointException as error:
        raise _damaged(path, next(iter(error.failures.values()))[0]) from None
    loaded = {key: own[key] if key in own else tensors[MODEL_PREFIX + key] for key in state}
    settings.require_the_same_table_optimizers(path, modules, state, loaded)

    if optimizer is not None:
        optimizer.load_state_dict(optimizers.joined_state(manifest, tensors, names))
    if manifest["settings"] is not None:
        settings.restore_settings(manifest["settings"], modules)
    model.load_state_dict({key: loaded[stored_name(key)] for key in entries}, strict=False)
    for weight, values in weights:
        weight.data = values.to(weight.device)
    restore_random_states(model, generators)
    return manifest["extra"]


def _find(root: Path) -> Path | None:
    """None tells the caller to start a new run, so a checkpoint in another form raises instead."""
    if path := folders.newest(root):
        return path
    if (root / folders.MANIFEST).exists():
        raise ValueError(
            f"{root} is a single save: pass the folder that holds it, as given to save_checkpoint"
        )
    for name, advice in _OTHER_CHECKPOINTS.items():
        if (root / name).exists():
            raise ValueError(f"{root} was not written by save_checkpoint: load it with {advice}")
    return None


def _open(path: Path) -> tuple[Manifest, "PortableReader"]:
    """Reads the manifest and verifies the files. Each rank verifies some of them."""
    from .reader import PortableReader  # torch's module is slow to import

    with _reporting_damage(path):
        manifest = torch.load(path / folders.MANIFEST, map_location="cpu", weights_only=True)
        version = manifest["version"]
    if version not in (1, VERSION):
        raise ValueError(
            f"{path} has format version {version}, and this opdeck reads up to {VERSION}"
        )
    with _reporting_damage(path):
        if version == VERSION or (path / folders.CHECKSUMS).exists():
            folders.verify(path, own_rank(), world_size())
        reader = PortableReader(path)
        if version == 1:
            checkpoint_version_1.verify(path, reader.read_metadata(), own_rank(), world_size())
            manifest |= checkpoint_version_1.MISSING_NOTES
    return manifest, reader


def _read_own(
    path: Path, manifest: Manifest, modules: settings.Modules, is_same_mesh: bool
) -> tuple[dict[str, object], States]:
    """This rank's local entries of the state dict, and its generators' states.

    On another mesh every rank takes rank 0's entries, as under DDP. It takes only the generators
    that all ranks had in the same state, since different replicas must not repeat one rank's
    numbers.
    """
    if manifest["settings"] is not None:
        settings.require_the_same_placements(path, manifest["settings"], modules, is_same_mesh)
    if manifest["own"] is None:
        return {}, {}
    with _reporting_damage(path):
        own, generators = read_pickle(path, manifest["own"][own_rank() if is_same_mesh else 0])
    if not is_same_mesh:
        generators = {name: generators[name] for name in manifest["common generators"] or ()}
    return own, generators


def _read_weights(
    path: Path,
    manifest: Manifest,
    stored: Mapping[str, "STORAGE_TYPES"],
    model: nn.Module,
    state: Mapping[str, object],
    own: Mapping[str, object],
) -> list[tuple[Tensor, Tensor]]:
    """Checks that the model fits, and returns each quantized weight with its stored values."""
    shards = {} if manifest["quantized"] is None else quantized_shards(model)
    weights = manifest["quantized"] or {}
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
    with _reporting_damage(path):
        return [(s.parameter, read_shard(path, s, weights[name])) for name, s in shards.items()]


def _empty(value: object) -> object:
    return torch.empty_like(value) if isinstance(value, Tensor) else value


def _shape(key: str, value: object) -> tuple[int, ...] | None:
    return value.shape if isinstance(value, Tensor) and not key.endswith("_extra_state") else None


def _require_the_same(path: Path, ours: _Shapes, theirs: _Shapes) -> None:
    if unmatched := ours.keys() ^ theirs.keys():
        key = min(unmatched)
        holder = "the model" if key in ours else "the checkpoint"
        raise ValueError(f"{path} belongs to another model: only {holder} has {key}")
    for key, shape in ours.items():
        if shape is not None and shape != theirs[key]:
            raise ValueError(
                f"{path} belongs to another model: its {key} has shape {list(theirs[key] or ())}, "
                f"not {list(shape)}"
            )


@contextlib.contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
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
