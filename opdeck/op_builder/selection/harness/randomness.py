"""Notices draws from torch's default generators, and takes them back."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor


def rng_states(device: torch.device) -> list[Tensor]:
    """Of the host and of the device. A draw on either changes them."""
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
