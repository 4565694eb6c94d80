"""Detects the use of torch's default random generators, and restores their state."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor


def rng_states(device: torch.device) -> list[Tensor]:
    """The RNG states of the CPU and of the device."""
    states = [torch.get_rng_state()]
    if has_rng_state(device):
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states


def keeping_rng_states(device: torch.device) -> AbstractContextManager[None]:
    if has_rng_state(device):
        return torch.random.fork_rng([device], device_type=device.type)
    return torch.random.fork_rng([], device_type="cpu")


def has_rng_state(device: torch.device) -> bool:
    return hasattr(getattr(torch, device.type, None), "get_rng_state")
