"""Writes a checkpoint."""

import contextlib
import io
import os
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from opdeck._utils.files import atomic_write, locked
from opdeck.parallel.ranks.rng import checksum

from . import folder as folders
from . import settings
from .format import (
    MODEL_PREFIX,
    VERSION,
    Extra,
    Notes,
    Place,
    StoredWeight,
    modules_by_name,
    on_any_number_of_ranks,
    parameter_names,
    stored_name,
    unquantized_state,
)
from .optimizer import divide_state
from .pickles import QuantizedShard, quantized_shards, write_pickles
from .ranks import on_every_rank, on_the_first_rank, own_rank, world_size
from .rng_state import random_states, replica_of


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    extra: Extra | None = None,
) -> Path:
    """Every rank calls it. The folder's earlier checkpoint goes only once this one is complete.

    `extra` is the first rank's, and holds what `torch.load(weights_only=True)` takes. It returns
    the new checkpoint's own folder.
    """
    import torch.distributed.checkpoint as dcp

    modules = modules_by_name(model)
    state = {stored_name(key): value for key, value in unquantized_state(model).items()}
    own = _of_this_rank_alone(model, state)
    tensors = {MODEL_PREFIX + key: value for key, value in state.items() if key not in own}
    notes: Notes = {"version": VERSION, "extra": extra or {}, "groups": None, "state": {}}
    notes["settings"] = settings.settings_of(modules)
    if optimizer is not None and optimizer not in settings.table_optimizers(modules).values():
        large, small = divide_state(optimizer, parameter_names(model, optimizer))
        tensors.update(large)
        notes.update(small)

    with contextlib.ExitStack() as lock:
        draft = on_the_first_rank(lambda: _begin(Path(folder), notes, lock))
        with on_any_number_of_ranks():
            dcp.save(tensors, checkpoint_id=draft)
        shards = _shards_to_write(model)
        reports = on_every_rank(lambda: _write_own_file(draft, model, own, shards))
        return on_the_first_rank(lambda: _finish(draft, notes, reports))


class _Report(NamedTuple):
    """What a rank tells the first one, once its files are on the disk."""

    own: Place
    weights: dict[str, StoredWeight]  # with only the shards that it wrote
    replica: int
    generators: dict[str, int]  # a checksum of each one's state
    checksums: dict[str, str]


def _of_this_rank_alone(model: nn.Module, state: dict[str, object]) -> dict[str, object]:
    """Extra state, and buffers that differ between the ranks. torch would keep one rank's."""
    own = {k: v for k, v in state.items() if not _is_dense(v) or k.endswith("_extra_state")}
    if world_size() == 1:
        return own
    parameters = {stored_name(name) for name, _ in model.named_parameters(remove_duplicate=False)}
    buffers = {
        key: value
        for key, value in state.items()
        if type(value) is Tensor and key not in parameters and key not in own
    }
    seen = on_every_rank(lambda: {k: (v.shape, checksum(v)) for k, v in buffers.items()})
    return own | {k: v for k, v in buffers.items() if len({each.get(k) for each in seen}) > 1}


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided


def _shards_to_write(model: nn.Module) -> dict[str, QuantizedShard]:
    """Those that no earlier rank holds too."""
    shards = quantized_shards(model)
    held = on_every_rank(lambda: {(name, shard.ranges) for name, shard in shards.items()})
    taken = {pair for earlier in held[: own_rank()] for pair in earlier}
    return {name: shard for name, shard in shards.items() if (name, shard.ranges) not in taken}


def _begin(root: Path, notes: Notes, lock: contextlib.ExitStack) -> Path:
    torch.save(notes, data := io.BytesIO())
    data.seek(0)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(data):
        raise ValueError(f"extra holds a {unsafe[0]}, which could not be loaded safely")
    root.mkdir(parents=True, exist_ok=True)
    lock.enter_context(locked(root))
    return folders.begin(root)


def _write_own_file(
    draft: Path, model: nn.Module, own: dict[str, object], shards: dict[str, QuantizedShard]
) -> _Report:
    file, generators = draft / folders.rank_file(own_rank()), random_states(model)
    values = [shard.weight.detach() for shard in shards.values()]
    first, *places = write_pickles(file, [(own, generators), *values])
    weights = {
        name: StoredWeight(shape=shard.shape, dim=shard.dim, places={shard.ranges: place})
        for (name, shard), place in zip(shards.items(), places, strict=True)
    }
    checksums = folders.checksums_of([file, *draft.glob(f"__{own_rank()}_*.distcp")])
    digests = {name: zlib.crc32(repr(state).encode()) for name, state in generators.items()}
    return _Report(first, weights, replica_of(model), digests, checksums)


def _finish(draft: Path, notes: Notes, reports: list[_Report]) -> Path:
    weights: dict[str, StoredWeight] = {}
    for report in reports:
        for name, weight in report.weights.items():
            weights.setdefault(name, weight)["places"].update(weight["places"])
    notes["quantized"] = weights
    notes["own"] = [report.own for report in reports]
    notes["replicas"] = [report.replica for report in reports]
    notes["common generators"] = [
        name
        for name, digest in reports[0].generators.items()
        if all(report.generators.get(name) == digest for report in reports)
    ]
    with atomic_write(draft / folders.NOTES) as file:
        torch.save(notes, file)
    checksums = folders.checksums_of([draft / folders.NOTES, draft / folders.METADATA])
    for report in reports:
        checksums |= report.checksums
    return folders.publish(draft, checksums)
