"""The files of a checkpoint, and the names inside them.

.metadata, *.distcp   dense tensors under `model/` and `optimizer/`, in the format of
                      `torch.distributed.checkpoint`
rank-N.bin            a rank's quantized shards, rank-local buffers and random state
opdeck.pt             the `Manifest`: the version, `extra`, settings, and where each shard is
checksums.json        a CRC-32 of each of the other files

This is version 2. Version 1 lacks quantized weights, tables' settings and the random state, and
loading it leaves those unchanged.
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

PickleLocation = tuple[str, int, int]  # a pickle's file, offset and length
Extra = dict[str, Any]  # the caller's own


class StoredWeight(TypedDict):
    """A quantized weight, as the shards of the ranks that saved it."""

    shape: tuple[int, ...]
    dim: int
    places: dict[Ranges, PickleLocation]


class Settings(TypedDict):
    """State that a resume needs and the modules' state dicts omit, by module name."""

    tables: dict[str, dict[str, Any]]  # the state dicts of their optimizers
    placements: dict[str, tuple[int, ...]]
    merged: dict[str, list[str]]  # adapters


# An entry that is None was not saved.
Manifest = TypedDict(
    "Manifest",
    {
        "version": int,
        "extra": Extra,
        "groups": list[dict[str, Any]] | None,  # the optimizer's, with names for parameters
        "state": dict[str, dict[str, object]],  # its small entries, by parameter
        "settings": Settings | None,
        "quantized": dict[str, StoredWeight] | None,
        "own": list[PickleLocation] | None,  # each rank's own entries and random state
        "replicas": list[int] | None,  # for each rank, the lowest rank of its replica
        "common generators": list[str] | None,  # those that all ranks had in one state
    },
    total=False,
)

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|_orig_mod\.|_checkpoint_wrapped_module\.")


def stored_name(name: str) -> str:
    """The name without the prefixes that DDP, `torch.compile` and activation checkpointing add."""
    return _WRAPPERS.sub("", name)


def modules_by_name(model: nn.Module) -> dict[str, nn.Module]:
    """The modules by their stored names. A wrapped module replaces its wrapper."""
    return {stored_name(f"{name}.")[:-1]: module for name, module in model.named_modules()}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameter_names(model: nn.Module, optimizer: Optimizer) -> list[str]:
    """The stored names of the optimizer's parameters, in its order."""
    names: dict[Tensor, str] = {each: stored_name(name) for name, each in model.named_parameters()}
    parameters = parameters_of(optimizer)
    if not all(parameter in names for parameter in parameters):
        raise ValueError(
            "the optimizer has a parameter that the model has not: make it after the model is "
            "sharded"
        )
    return [names[parameter] for parameter in parameters]


def unquantized_state(model: nn.Module) -> dict[str, object]:
    """The state dict without its quantized weights, whose shards are not DTensors."""
    quantized = {
        stored_name(key)
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if isinstance(parameter, QuantizedWeight)
        for key in (name, *state_keys(name))
    }
    entries = model.state_dict()
    keys: dict[str, str] = {}
    for key in entries:
        if (other := keys.setdefault(stored_name(key), key)) != key:
            raise ValueError(
                f"{key} and {other} would have the same name in a checkpoint, which drops DDP's "
                "prefix 'module.': rename that submodule"
            )
    return {
        key: entries[key] for name, key in keys.items() if name.partition("@")[0] not in quantized
    }


@contextlib.contextmanager
def on_any_number_of_ranks() -> Iterator[None]:
    """Silences torch's warning about saving or loading in a single process."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield
