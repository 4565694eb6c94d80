"""What a checkpoint holds, and under which names.

Dense tensors are in torch's files, under `model/` and `optimizer/`. Each rank adds a file of
pickles, and the first one adds the notes.
"""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any, TypedDict

from torch import Tensor, nn
from torch.optim import Optimizer

from opdeck.nn.state_dict import state_keys
from opdeck.parallel.shards.spec import Ranges
from opdeck.quantization.weight import QuantizedWeight

VERSION = 2
MODEL_PREFIX, OPTIMIZER_PREFIX = "model/", "optimizer/"

Place = tuple[str, int, int]  # a pickle's file, offset and length
Extra = dict[str, Any]  # the caller's own


class StoredWeight(TypedDict):
    """A quantized weight, as the shards of the ranks that saved it."""

    shape: tuple[int, ...]
    dim: int
    places: dict[Ranges, Place]


class Settings(TypedDict):
    """What a resume needs of some modules, and their state dicts leave out. By module."""

    tables: dict[str, dict[str, Any]]  # the state dicts of their optimizers
    placements: dict[str, tuple[int, ...]]
    merged: dict[str, list[str]]  # adapters


# An entry that is None was not saved.
Notes = TypedDict(
    "Notes",
    {
        "version": int,
        "extra": Extra,
        "groups": list[dict[str, Any]] | None,  # the optimizer's, with names for parameters
        "state": dict[str, dict[str, object]],  # its small entries, by parameter
        "settings": Settings | None,
        "quantized": dict[str, StoredWeight] | None,
        "own": list[Place] | None,  # each rank's own entries and random state
        "replicas": list[int] | None,  # for each rank, the first of its replica
        "common generators": list[str] | None,  # those that all ranks had in one state
    },
    total=False,
)

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|_orig_mod\.|_checkpoint_wrapped_module\.")


def stored_name(name: str) -> str:
    """Without what DDP, the compiler and activation checkpointing add to it."""
    return _WRAPPERS.sub("", name)


def modules_by_name(model: nn.Module) -> dict[str, nn.Module]:
    """A wrapped module takes its wrapper's name."""
    return {stored_name(f"{name}.")[:-1]: module for name, module in model.named_modules()}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameter_names(model: nn.Module, optimizer: Optimizer) -> list[str]:
    """In the optimizer's order."""
    names: dict[Tensor, str] = {each: stored_name(name) for name, each in model.named_parameters()}
    parameters = parameters_of(optimizer)
    if not all(parameter in names for parameter in parameters):
        raise ValueError(
            "the optimizer has a parameter that the model has not: make it after the model is "
            "sharded"
        )
    return [names[parameter] for parameter in parameters]


def unquantized_state(model: nn.Module) -> dict[str, object]:
    """The state dict without its quantized weights, whose shards are no DTensors."""
    quantized = {
        stored_name(key)
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if isinstance(parameter, QuantizedWeight)
        for key in (name, *state_keys(name))
    }
    entries = model.state_dict().items()
    return {k: v for k, v in entries if stored_name(k).partition("@")[0] not in quantized}


@contextlib.contextmanager
def on_any_number_of_ranks() -> Iterator[None]:
    """torch warns of a checkpoint that a single process saves or loads."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield
