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
    Manifest,
    PickleLocation,
    StoredWeight,
    modules_by_name,
    on_any_number_of_ranks,
    parameter_names,
    stored_name,
    unquantized_state,
)
from .optimizer import split_state
from .pickles import QuantizedShard, quantized_shards, write_pickles
from .ranks import on_every_rank, on_the_first_rank, own_rank, world_size
from .rng_state import random_states, replica_of


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    extra: Extra | None = None,
) -> Path:
    """Saves a model, an optimizer and the random state, so that training can resume.

    Every rank must call it. It also works for an unsharded model in a single process. The
    checkpoint includes quantized weights, which adapters are merged into them, trainable embedding
    tables with their optimizers, and each rank's Python, NumPy and torch generators. Gradients are
    not saved.

    The previous checkpoint is deleted only once the new one is complete, so an interrupted save
    loses nothing. Other files in the folder are kept, as is a checkpoint behind a symbolic link.
    Two saves into the same folder run one after the other.

    Args:
        folder: A folder that all ranks can reach. It is created if necessary.
        model: The model, which may be wrapped by DDP, `fully_shard` or `torch.compile`.
        optimizer: An optimizer of the model's parameters.
        extra: Anything else that `torch.load(weights_only=True)` can read, such as the step number
            or a scheduler's state dict. Rank 0's is saved.

    Returns:
        The subfolder `save-N` that holds the new checkpoint.
    """
    import torch.distributed.checkpoint as dcp

    modules = modules_by_name(model)
    state = {stored_name(key): value for key, value in unquantized_state(model).items()}
    own = _rank_local_state(model, state)
    tensors = {MODEL_PREFIX + key: value for key, value in state.items() if key not in own}
    manifest: Manifest = {"version": VERSION, "extra": extra or {}, "groups": None, "state": {}}
    manifest["settings"] = settings.settings_of(modules)
    if optimizer is not None and optimizer not in settings.table_optimizers(modules).values():
        large, small = split_state(optimizer, parameter_names(model, optimizer))
        tensors.update(large)
        manifest.update(small)

    with contextlib.ExitStack() as lock:
        draft = on_the_first_rank(lambda: _begin(Path(folder), manifest, lock))
        with on_any_number_of_ranks():
            dcp.save(tensors, checkpoint_id=draft)
        shards = _shards_to_write(model)
        reports = on_every_rank(lambda: _write_own_file(draft, model, own, shards))
        return on_the_first_rank(lambda: _finish(draft, manifest, reports))


class _Report(NamedTuple):
    """What a rank sends to rank 0 once its files are on disk."""

    own: PickleLocation
    weights: dict[str, StoredWeight]  # with only the shards that it wrote
    replica: int
    generators: dict[str, int]  # a checksum of each one's state
    checksums: dict[str, str]


def _rank_local_state(model: nn.Module, state: dict[str, object]) -> dict[str, object]:
    """Extra state, and buffers that differ between ranks. torch would keep only one rank's copy."""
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
    """This rank's quantized shards, without those that a lower rank also holds."""
    shards = quantized_shards(model)
    held = on_every_rank(lambda: {(name, shard.ranges) for name, shard in shards.items()})
    taken = {pair for earlier in held[: own_rank()] for pair in earlier}
    return {name: shard for name, shard in shards.items() if (name, shard.ranges) not in taken}


def _begin(root: Path, manifest: Manifest, lock: contextlib.ExitStack) -> Path:
    data = io.BytesIO()
    torch.save(manifest, data)
    data.seek(0)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(data):
        raise ValueError(
            f"extra or the optimizer holds a {unsafe[0]}, which cannot be loaded safely"
        )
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


def _finish(draft: Path, manifest: Manifest, reports: list[_Report]) -> Path:
    weights: dict[str, StoredWeight] = {}
    for report in reports:
        for name, weight in report.weights.items():
            weights.setdefault(name, weight)["places"].update(weight["places"])
    manifest["quantized"] = weights
    manifest["own"] = [report.own for report in reports]
    manifest["replicas"] = [report.replica for report in reports]
    manifest["common generators"] = [
        name
        for name, digest in reports[0].generators.items()
        if all(report.generators.get(name) == digest for report in reports)
    ]
    with atomic_write(draft / folders.MANIFEST) as file:
        torch.save(manifest, file)
    checksums = folders.checksums_of([draft / folders.MANIFEST, draft / folders.METADATA])
    for report in reports:
        checksums |= report.checksums
    return folders.publish(draft, checksums)
