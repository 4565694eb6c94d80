"""Stores an optimizer's state by parameter name, with the large tensors apart from the rest.

In every function, `names` lists the optimizer's parameters in its own order.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from opdeck._utils.tensors import is_dtensor

from .format import OPTIMIZER_PREFIX, Manifest, parameters_of

if TYPE_CHECKING:
    from torch.distributed.checkpoint.metadata import STORAGE_TYPES


def split_state(optimizer: Optimizer, names: Sequence[str]) -> tuple[dict[str, Tensor], Manifest]:
    """The tensors for `torch.distributed.checkpoint`, and the entries for the manifest."""
    saved, small = optimizer.state_dict(), {}
    tensors: dict[str, Tensor] = {}
    for number, entry in saved["state"].items():
        large = sorted(key for key, value in entry.items() if _is_large(value))
        small[names[number]] = {key: value for key, value in entry.items() if key not in large}
        tensors |= {f"{OPTIMIZER_PREFIX}{names[number]}/{key}": entry[key] for key in large}
    groups = [{**g, "params": [names[n] for n in g["params"]]} for g in saved["param_groups"]]
    return tensors, {"groups": groups, "state": small}


def require_the_same_groups(
    path: Path, manifest: Manifest, optimizer: Optimizer, names: Sequence[str], optional: set[str]
) -> None:
    """The stored groups may lack the parameters whose names are `optional`."""
    if manifest["groups"] is None:
        raise ValueError(f"{path} was saved without an optimizer")
    remaining = iter(names)
    groups = [[next(remaining) for _ in group["params"]] for group in optimizer.param_groups]
    without = [[name for name in group if name not in optional] for group in groups]
    if [group["params"] for group in manifest["groups"]] not in (groups, without):
        raise ValueError(f"{path} is for an optimizer with other groups of parameters")


def empty_state(
    stored: Mapping[str, "STORAGE_TYPES"], optimizer: Optimizer, names: Sequence[str]
) -> dict[str, Tensor]:
    """Tensors to load the state into. One with its parameter's shape is sharded like it."""
    from torch.distributed.checkpoint import TensorStorageMetadata

    parameters, tensors = dict(zip(names, parameters_of(optimizer), strict=True)), {}
    for key, about in stored.items():
        if key.startswith(OPTIMIZER_PREFIX) and isinstance(about, TensorStorageMetadata):
            parameter, dtype = parameters[_name_and_part(key)[0]], about.properties.dtype
            if about.size == parameter.shape:
                tensors[key] = torch.empty_like(parameter, dtype=dtype)
            else:
                tensors[key] = torch.empty(about.size, dtype=dtype)
    return tensors


def joined_state(
    manifest: Manifest, tensors: Mapping[str, object], names: Sequence[str]
) -> StateDict:
    """The state dict for the optimizer's `load_state_dict`."""
    numbers = {name: number for number, name in enumerate(names)}
    state = {numbers[name]: entry for name, entry in manifest["state"].items()}
    for key, tensor in tensors.items():
        if key.startswith(OPTIMIZER_PREFIX):
            name, part = _name_and_part(key)
            state[numbers[name]][part] = tensor
    groups = [{**g, "params": [numbers[n] for n in g["params"]]} for g in manifest["groups"] or ()]
    return {"state": state, "param_groups": groups}


def _is_large(value: object) -> bool:
    """Whether it goes into torch's files. Those cannot hold a sparse tensor, such as a momentum."""
    if not isinstance(value, Tensor):
        return False
    return is_dtensor(value) or (value.dim() > 0 and value.layout is torch.strided)


def _name_and_part(key: str) -> tuple[str, str]:
    name, _, part = key.removeprefix(OPTIMIZER_PREFIX).rpartition("/")
    return name, part
