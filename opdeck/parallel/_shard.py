"""Splits a model over ranks, in place."""

import functools
import hashlib
from typing import Any, NoReturn

import torch
from torch import nn

from ._edits import SLICES, Edits
from ._plan import make_plan
from ._regions import Range
from ._team import Team

# transformers' methods that would take a rank's slices for the whole model.
_NEED_WHOLE_WEIGHTS = ("save_pretrained", "resize_token_embeddings")


def shard_model(model: nn.Module, injection_policy: object, tp_size: int) -> None:
    """Leave this rank with its slices. With `tp_size=1`, only check the policy."""
    if not isinstance(tp_size, int) or isinstance(tp_size, bool) or tp_size < 1:
        raise ValueError(f"tp_size must be a positive integer, not {tp_size!r}")
    if local_slices(model):
        raise ValueError("this model is already split over ranks")
    if tp_size == 1 and injection_policy is None:
        return
    plan = make_plan(model, injection_policy)
    if tp_size == 1:
        return
    team = Team(tp_size)
    edits = Edits(model, plan, team)
    _require_the_same_model(edits, team)
    edits.apply()
    for name in _NEED_WHOLE_WEIGHTS:
        if hasattr(model, name):
            setattr(model, name, functools.partial(_refuse, name))


def local_slices(model: nn.Module) -> dict[str, tuple[str, int | None, list[Range]]]:
    """For each sliced parameter: its name in the whole model, a dimension, and the ranges held.

    A tied parameter is listed under each of its names.
    """
    slices: dict[str, tuple[str, int | None, list[Range]]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, (dim, ranges) in vars(module).get(SLICES, {}).items():
            full = f"{path}.{name}".lstrip(".")
            slices[full] = (full, dim, list(ranges))
    return slices


def _require_the_same_model(edits: Edits, team: Team) -> None:
    """Slices of different models would add up to a model that nobody has."""
    digest = hashlib.sha256()
    for parameter in edits.cuts:
        sample = [] if parameter.is_meta else parameter.detach().flatten()[-8:].tolist()
        digest.update(repr((parameter.shape, parameter.dtype, sample)).encode())
    digests = team.exchange(torch.tensor(list(digest.digest()), dtype=torch.uint8, device="cpu"))
    if (digests != digests[0]).any():
        raise ValueError(
            "the ranks hold different models or policies: load the same checkpoint on each, "
            "or call torch.manual_seed with the same seed before building the model"
        )


def _refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(f"{name} needs the whole model, and this rank holds only its slices")
