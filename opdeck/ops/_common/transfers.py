"""Copies a few integers from the host to a device, without synchronizing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opdeck._utils.devices import HOST_TYPES
from opdeck._utils.torch_internals import add_to_each
from opdeck.accelerator.selection import accelerator_for


def integers_on(device: torch.device, values: Sequence[int]) -> Tensor:
    accelerator = None if device.type in HOST_TYPES else accelerator_for(device.type)
    if accelerator and accelerator.is_current_stream_capturing():
        # A graph keeps its kernels' arguments, but would read the host's memory at each replay.
        result = torch.zeros(len(values), dtype=torch.int64, device=device)
        add_to_each(result.split(1), list(values))
        return result
    if accelerator and accelerator.supports("pinned_memory"):
        pinned = accelerator.pin_memory(torch.tensor(values, dtype=torch.int64, device="cpu"))
        return pinned.to(device, non_blocking=True)
    return torch.tensor(values, dtype=torch.int64, device=device)
