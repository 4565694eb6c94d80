"""Checkpoints of a model and its optimizer, through `torch.distributed.checkpoint`."""

import contextlib
import io
import os
import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from opdeck._utils.files import atomic_write, locked
from opdeck._utils.interrupts import is_interruption
from opdeck.nn.state_dict import state_keys
from opdeck.parallel.ranks.rng import checksum
from opdeck.quantization.weight import QuantizedWeight

from . import folder as folders
from . import optimizer as optimizers
from . import settings
from .pickles import Place, QuantizedShard, quantized_shards, read_pickle, read_shard, write_pickles
from .ranks import locally_on_every_rank, on_every_rank, on_the_first_rank, own_rank, world_size
from .rng_state import States, random_states, replica_of, restore_random_states

VERSION = 2  # version 1 has no checksums, quantized weights, settings or state of each rank
_MODEL = "model/"
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|_orig_mod\.|_checkpoint_wrapped_module\.")


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    extra: dict[str, Any] | None = None,
) -> Path:
    """Every rank calls it. The folder's earlier checkpoint goes only once this one is complete.

    `extra` is the first rank's, and holds what `torch.load(weights_only=True)` takes. It returns
    the new checkpoint's own folder.
    """
    import torch.distributed.checkpoint as dcp

    modules, state = _modules(model), {_short(k): v for k, v in _unquantized(model).items()}
    own = _of_this_rank_alone(model, state)
    tensors = {_MODEL + key: value for key, value in state.items() if key not in own}
    notes: dict[str, Any] = {"version": VERSION, "extra": extra or {}, "groups": None, "state": {}}
    notes["settings"] = settings.settings_of(modules)
    if optimizer is not None and optimizer not in settings.table_optimizers(modules).values():
        large, small = optimizers.divide_state(optimizer, _names(model, optimizer))
        tensors |= large
        notes |= small

    with contextlib.ExitStack() as lock:
        draft = on_the_first_rank(lambda: _begin(Path(folder), notes, lock))
        with _on_any_number_of_ranks():
            dcp.save(tensors, checkpoint_id=draft)
        shards = _shards_to_write(model)
        parts = on_every_rank(lambda: _write_part(draft, model, own, shards))
        return on_the_first_rank(lambda: _finish(draft, notes, parts))


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> dict[str, Any] | None:
    """Loads the folder's checkpoint, however it was sharded, and returns its `extra`.

    It returns None if there is none yet. After an error, nothing has changed.
    """
    import torch.distributed.checkpoint as dcp

    path = on_the_first_rank(lambda: folders.newest(Path(folder)))
    if path is None:
        return None
    notes, stored = locally_on_every_rank(lambda: _read(path))
    modules, entries = _modules(model), _unquantized(model)
    state = {_short(key): value for key, value in entries.items()}
    is_same_mesh = on_every_rank(lambda: replica_of(model)) == notes.get("replicas")
    own, generators = locally_on_every_rank(lambda: _read_own(path, notes, modules, is_same_mesh))
    weights = locally_on_every_rank(lambda: _read_weights(path, notes, stored, model, state, own))
    tensors = {_MODEL + key: _empty(value) for key, value in state.items() if key not in own}
    if notes["groups"] is None and optimizer in settings.table_optimizers(modules).values():
        optimizer = None
    if optimizer is not None:
        names = _names(model, optimizer)
        optional = settings.stepping_tables(modules)
        optimizers.require_the_same_groups(path, notes, optimizer, names, optional)
        tensors |= optimizers.empty_state(stored, optimizer, names)
    try:
        with _on_any_number_of_ranks():
            dcp.load(tensors, checkpoint_id=path)
    except dcp.CheckpointException as error:
        raise _damaged(path, next(iter(error.failures.values()))[0]) from None
    loaded = {key: own[key] if key in own else tensors[_MODEL + key] for key in state}
    settings.require_the_same_rules(path, modules, state, loaded)

    if optimizer is not None:
        optimizer.load_state_dict(optimizers.joined_state(notes, tensors, names))
    if notes["version"] > 1:
        settings.restore_settings(notes["settings"], modules)
    model.load_state_dict({key: loaded[_short(key)] for key in entries}, strict=False)
    for weight, values in weights:
        weight.data = values.to(weight.device)
    restore_random_states(model, generators)
    return notes["extra"]


def _unquantized(model: nn.Module) -> dict[str, Any]:
    """The state dict without its quantized weights, whose shards are no DTensors."""
    state = model.state_dict()
    quantized = {
        _short(key)
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if isinstance(parameter, QuantizedWeight)
        for key in (name, *state_keys(name))
    }
    return {key: v for key, v in state.items() if _short(key).partition("@")[0] not in quantized}


def _short(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _modules(model: nn.Module) -> dict[str, nn.Module]:
    """A wrapped module takes its wrapper's name."""
    return {_short(f"{name}.")[:-1]: module for name, module in model.named_modules()}


def _names(model: nn.Module, optimizer: Optimizer) -> list[str]:
    known: dict[Tensor, str] = {each: _short(name) for name, each in model.named_parameters()}
    parameters = optimizers.parameters_of(optimizer)
    if not all(parameter in known for parameter in parameters):
        raise ValueError(
            "the optimizer has a parameter that the model has not: make it after the split"
        )
    return [known[parameter] for parameter in parameters]


def _empty(value: object) -> object:
    return torch.empty_like(value) if isinstance(value, Tensor) else value


def _of_this_rank_alone(model: nn.Module, state: dict[str, Any]) -> dict[str, object]:
    """Extra state, and buffers that differ between the ranks. torch would keep one rank's."""
    own = {k: v for k, v in state.items() if not _is_dense(v) or k.endswith("_extra_state")}
    if world_size() == 1:
        return own
    parameters = {_short(name) for name, _ in model.named_parameters(remove_duplicate=False)}
    others = [key for key in state if key not in parameters and key not in own]
    buffers = [key for key in others if type(state[key]) is Tensor]
    seen = on_every_rank(lambda: {k: (state[k].shape, checksum(state[k])) for k in buffers})
    differing = [key for key in buffers if len({each.get(key) for each in seen}) > 1]
    return own | {key: state[key] for key in differing}


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided


def _shards_to_write(model: nn.Module) -> dict[str, QuantizedShard]:
    """Those that no earlier rank holds too."""
    shards = {_short(name): shard for name, shard in quantized_shards(model).items()}
    held = on_every_rank(lambda: {(name, shard.ranges) for name, shard in shards.items()})
    taken = set().union(*held[: own_rank()])
    return {name: shard for name, shard in shards.items() if (name, shard.ranges) not in taken}


class _Part(NamedTuple):
    """What a rank tells the first one, once its files are on the disk."""

    own: Place
    shards: list[tuple[Any, ...]]
    replica: int
    generators: dict[str, int]  # a checksum of each one's state
    checksums: dict[str, str]


def _begin(root: Path, notes: dict[str, Any], lock: contextlib.ExitStack) -> Path:
    torch.save(notes, data := io.BytesIO())
    data.seek(0)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(data):
        raise ValueError(f"extra holds a {unsafe[0]}, which could not be loaded safely")
    root.mkdir(parents=True, exist_ok=True)
    lock.enter_context(locked(root))
    return folders.begin(root)


def _write_part(
    draft: Path, model: nn.Module, own: dict[str, object], shards: dict[str, QuantizedShard]
) -> _Part:
    file, generators = draft / folders.rank_file(own_rank()), random_states(model)
    weights = [shard.weight.detach() for shard in shards.values()]
    first, *places = write_pickles(file, [(own, generators), *weights])
    written = [
        (name, shard.shape, shard.dim, shard.ranges, place)
        for (name, shard), place in zip(shards.items(), places, strict=True)
    ]
    checksums = folders.checksums_of([file, *draft.glob(f"__{own_rank()}_*.distcp")])
    digests = {name: zlib.crc32(repr(state).encode()) for name, state in generators.items()}
    return _Part(first, written, replica_of(model), digests, checksums)


def _finish(draft: Path, notes: dict[str, Any], parts: list[_Part]) -> Path:
    quantized: dict[str, dict[str, Any]] = {}
    for part in parts:
        for name, shape, dim, ranges, place in part.shards:
            about = quantized.setdefault(name, {"shape": shape, "dim": dim, "places": {}})
            about["places"][ranges] = place
    of_the_ranks = {
        "quantized": quantized,
        "own": [part.own for part in parts],
        "replicas": [part.replica for part in parts],
        "common generators": [
            name
            for name, digest in parts[0].generators.items()
            if all(part.generators.get(name) == digest for part in parts)
        ],
    }
    with atomic_write(draft / folders.NOTES) as file:
        torch.save(notes | of_the_ranks, file)
    checksums = folders.checksums_of([draft / folders.NOTES, draft / folders.METADATA])
    for part in parts:
        checksums |= part.checksums
    return folders.publish(draft, checksums)


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The notes, and what torch says of each tensor. The ranks share the checksums out."""
    import torch.distributed.checkpoint as dcp

    with _naming_damage(path):
        notes = torch.load(path / folders.NOTES, map_location="cpu", weights_only=True)
        version = notes["version"]
    if version not in (1, VERSION):
        raise ValueError(
            f"{path} has format version {version}, and this opdeck reads up to {VERSION}"
        )
    with _naming_damage(path):
        if version > 1 or (path / folders.CHECKSUMS).exists():
            folders.verify(path, own_rank(), world_size())
        metadata = dcp.FileSystemReader(path).read_metadata()
        if version == 1:
            folders.verify_version_1(path, metadata, own_rank(), world_size())
    return notes, metadata.state_dict_metadata


def _read_own(
    path: Path, notes: dict[str, Any], modules: settings.Modules, is_same_mesh: bool
) -> tuple[dict[str, Any], States]:
    """This rank's entries of the state dict, and its generators' states.

    Another mesh takes the first rank's entries, as DDP would. It takes only the states that all
    ranks had in common, since its replicas must not all draw one rank's numbers.
    """
    if notes["version"] == 1:
        return {}, {}
    settings.require_the_same_placements(path, notes["settings"], modules, is_same_mesh)
    with _naming_damage(path):
        own, generators = read_pickle(path, notes["own"][own_rank() if is_same_mesh else 0])
    if not is_same_mesh:
        generators = {name: generators[name] for name in notes["common generators"]}
    return own, generators


def _read_weights(
    path: Path,
    notes: dict[str, Any],
    stored: dict[str, Any],
    model: nn.Module,
    state: dict[str, Any],
    own: dict[str, Any],
) -> list[tuple[Tensor, Tensor]]:
    """Checks that the model fits, and returns each quantized weight with its stored values."""
    shards: dict[str, QuantizedShard] = {}
    if notes["version"] > 1:
        shards = {_short(name): shard for name, shard in quantized_shards(model).items()}
    quantized = notes.get("quantized", {})
    ours = {key: _shape(key, value) for key, value in state.items()}
    ours |= {f"{name} (quantized)": shard.shape for name, shard in shards.items()}
    theirs = {
        key.removeprefix(_MODEL): getattr(about, "size", None)
        for key, about in stored.items()
        if key.startswith(_MODEL)
    }
    theirs |= {key: _shape(key, value) for key, value in own.items()}
    theirs |= {f"{name} (quantized)": about["shape"] for name, about in quantized.items()}
    _require_the_same(path, ours, theirs)
    with _naming_damage(path):
        return [
            (
                each.parameter,
                read_shard(path, each, quantized[name]["dim"], quantized[name]["places"]),
            )
            for name, each in shards.items()
        ]


def _shape(key: str, value: object) -> tuple[int, ...] | None:
    """None where any will do."""
    return value.shape if isinstance(value, Tensor) and not key.endswith("_extra_state") else None


def _require_the_same(path: Path, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    for key in sorted(ours.keys() ^ theirs.keys()):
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


@contextlib.contextmanager
def _on_any_number_of_ranks() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield
