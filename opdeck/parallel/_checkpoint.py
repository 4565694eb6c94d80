"""Checkpoints of a model and its optimizer, through `torch.distributed.checkpoint`.

Each save gets a numbered folder, which has its name only once every rank's part is on disk.
"""

import io
import os
import re
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from opdeck.nn import QuantizedWeight, state_keys

VERSION = 1
_NOTES = "opdeck.pt"
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|_orig_mod\.|_checkpoint_wrapped_module\.")


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    extra: dict[str, Any] | None = None,
) -> Path:
    """Every rank calls it. The folder's earlier checkpoint goes only once this one is complete.

    `extra` is the first rank's, and holds what `torch.load(weights_only=True)` takes. Quantized
    weights are frozen, and left out. It returns the new checkpoint's own folder.
    """
    import torch.distributed.checkpoint as dcp

    tensors = {f"model/{_short(key)}": value for key, value in _trained(model).items()}
    notes: dict[str, Any] = {"version": VERSION, "extra": extra or {}, "groups": None, "state": {}}
    if optimizer is not None:
        names, saved = _names(model, optimizer), optimizer.state_dict()
        notes["groups"] = [
            {**group, "params": [names[n] for n in group["params"]]}
            for group in saved["param_groups"]
        ]
        for number, entry in saved["state"].items():
            large = {key for key, value in entry.items() if torch.is_tensor(value) and value.dim()}
            notes["state"][names[number]] = {k: v for k, v in entry.items() if k not in large}
            tensors |= {f"optimizer/{names[number]}/{key}": entry[key] for key in sorted(large)}
    root = Path(folder)
    draft = _on_the_first_rank(lambda: _begin(root, notes))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.save(tensors, checkpoint_id=draft)
    return _on_the_first_rank(lambda: _publish(draft))


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> dict[str, Any] | None:
    """Loads the folder's checkpoint, however it was split, and returns its `extra`.

    It returns None if there is none yet. After an error, nothing has changed.
    """
    import torch.distributed.checkpoint as dcp

    path = _on_the_first_rank(lambda: next(reversed(_complete(Path(folder))), None))
    if path is None:
        return None
    notes, stored = _read(path)
    own = _trained(model)
    tensors = {f"model/{_short(key)}": _empty(value) for key, value in own.items()}
    _require_the_same(path, tensors, {k: v for k, v in stored.items() if k.startswith("model/")})
    if optimizer is not None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        names = _names(model, optimizer)
        _require_the_same_groups(path, notes["groups"], optimizer, names)
        by_name = dict(zip(names, parameters, strict=True))
        for key, about in stored.items():
            if key.startswith("optimizer/"):
                like, dtype = by_name[key.split("/")[1]], about.properties.dtype
                is_alike = about.size == like.shape
                empty = torch.empty(about.size, dtype=dtype) if not is_alike else None
                tensors[key] = torch.empty_like(like, dtype=dtype) if is_alike else empty
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(tensors, checkpoint_id=path)
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise ValueError(f"{path} is damaged: {cause}") from None
    if optimizer is not None:
        optimizer.load_state_dict(_optimizer_state(notes, tensors, names))
    model.load_state_dict({key: tensors[f"model/{_short(key)}"] for key in own}, strict=False)
    return notes["extra"]


def _trained(model: nn.Module) -> dict[str, Any]:
    state = model.state_dict()
    frozen = {
        _short(key)
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if isinstance(parameter, QuantizedWeight)
        for key in (name, *state_keys(name))
    }
    return {key: v for key, v in state.items() if _short(key).partition("@")[0] not in frozen}


def _short(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _empty(value: Any) -> Any:
    return torch.empty_like(value) if isinstance(value, Tensor) else value


def _names(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[str]:
    known = {parameter: _short(name) for name, parameter in model.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not all(parameter in known for parameter in parameters):
        raise ValueError(
            "the optimizer has a parameter that the model has not: make it after the split"
        )
    return [known[parameter] for parameter in parameters]


def _optimizer_state(notes: Any, tensors: dict[str, Any], names: list[str]) -> dict[str, Any]:
    numbers = {name: number for number, name in enumerate(names)}
    state = {numbers[name]: entry for name, entry in notes["state"].items()}
    for key, tensor in tensors.items():
        if key.startswith("optimizer/"):
            _, name, part = key.split("/")
            state[numbers[name]][part] = tensor
    groups = [{**g, "params": [numbers[name] for name in g["params"]]} for g in notes["groups"]]
    return {"state": state, "param_groups": groups}


def _require_the_same(path: Path, own: dict[str, Any], stored: dict[str, Any]) -> None:
    for key in sorted(own.keys() ^ stored.keys()):
        holder = "the model" if key in own else "the checkpoint"
        raise ValueError(f"{path} is of another model: only {holder} has {key.partition('/')[2]}")
    for key, value in own.items():
        if isinstance(value, Tensor) and value.shape != stored[key].size:
            raise ValueError(
                f"{path} is of another model: its {key.partition('/')[2]} has shape "
                f"{list(stored[key].size)}, not {list(value.shape)}"
            )


def _require_the_same_groups(path: Path, groups: Any, optimizer: Any, names: list[str]) -> None:
    if groups is None:
        raise ValueError(f"{path} was saved without an optimizer")
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    saved = [group["params"] for group in groups]
    if list(map(len, saved)) != sizes or [name for each in saved for name in each] != names:
        raise ValueError(f"{path} is of an optimizer with other groups of parameters")


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    import torch.distributed.checkpoint as dcp

    try:
        notes = torch.load(path / _NOTES, map_location="cpu", weights_only=True)
        version, stored = notes["version"], dcp.FileSystemReader(path).read_metadata()
    except Exception as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if version != VERSION:
        raise ValueError(f"{path} has format version {version}, and this opdeck reads {VERSION}")
    return notes, stored.state_dict_metadata


def _complete(root: Path) -> list[Path]:
    found = (path for path in root.glob("save-*") if re.fullmatch(r"save-[0-9]+", path.name))
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


def _begin(root: Path, notes: dict[str, Any]) -> Path:
    torch.save(notes, data := io.BytesIO())
    data.seek(0)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(data):
        raise ValueError(f"extra holds a {unsafe[0]}, which could not be loaded safely")
    for left in root.glob("save-*.partial"):  # by a save that was killed
        shutil.rmtree(left)
    number = max((int(path.name.partition("-")[2]) for path in _complete(root)), default=0) + 1
    (draft := root / f"save-{number}.partial").mkdir(parents=True)
    with (draft / _NOTES).open("wb") as file:
        file.write(data.getvalue())
        file.flush()
        os.fsync(file.fileno())
    return draft


def _publish(draft: Path) -> Path:
    path = draft.rename(draft.with_suffix(""))
    for older in _complete(path.parent)[:-1]:
        shutil.rmtree(older.rename(older.with_suffix(".partial")))
    return path


def _on_the_first_rank(function: Callable[[], Any]) -> Any:
    """Every rank gets its result, or its error."""
    if not dist.is_initialized():
        return function()
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome = [function()]
        except Exception as error:
            outcome = [error]
    dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
