"""The state of a rank's random number generators: Python's, NumPy's and torch's."""

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from opdeck.accelerator.selection import accelerator_for
from opdeck.parallel.shards.state import group_of

from .ranks import own_rank

States = dict[str, object]  # by generator, in plain values that `repr` shows in full
_Generator = tuple[Callable[[], object], Callable[[Any], object]]  # its getter and setter


def replica_of(model: nn.Module) -> int:
    """The lowest global rank of this rank's replica, whose ranks share their random state."""
    if (group := group_of(model)) is not None:
        return dist.get_global_rank(group.process_group, 0)
    return own_rank()


def random_states(model: nn.Module) -> States:
    return {name: read() for name, (read, _) in _generators(model).items()}


def restore_random_states(model: nn.Module, states: States) -> None:
    for name, (_, write) in _generators(model).items():
        if name in states:
            write(states[name])


def _generators(model: nn.Module) -> dict[str, _Generator]:
    """The generators, named without a device index, since a rank may resume on another device."""
    found: dict[str, _Generator] = {
        "python": (random.getstate, random.setstate),
        "cpu": _in_bytes(torch.get_rng_state, torch.set_rng_state),
    }
    if numpy := sys.modules.get("numpy"):
        found["numpy"] = partial(_numpy_state, numpy.random.get_state), numpy.random.set_state
    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    devices = {device for device in devices if device.type not in ("cpu", "meta")}
    for number, device in enumerate(sorted(devices, key=str)):
        if (accelerator := accelerator_for(device.type)) is not None:
            found[f"{device.type} {number}"] = _in_bytes(
                partial(accelerator.get_rng_state, device.index),
                partial(accelerator.set_rng_state, device_index=device.index),
            )
    return found


def _in_bytes(
    read: Callable[[], torch.Tensor], write: Callable[[torch.Tensor], object]
) -> _Generator:
    return (
        lambda: bytes(read().tolist()),
        lambda state: write(torch.tensor(list(state), dtype=torch.uint8, device="cpu")),
    )


def _numpy_state(read: Callable[..., dict[str, Any]]) -> object:
    state = read(legacy=False)
    plain = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in state["state"].items()}
    return {**state, "state": plain}
