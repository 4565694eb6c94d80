"""What the sharded modules for inference and for training both need of a process group."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor


def rank_and_size(group: dist.ProcessGroup | None) -> tuple[int, int]:
    """This process's rank in `group`, and the group's size. None is the default group."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("there is no process group: call opdeck.init_distributed() first")
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("this process is not in the group")
    return rank, dist.get_world_size(group)


def all_gather(tensor: Tensor, group: dist.ProcessGroup | None) -> list[Tensor]:
    gathered = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, tensor, group)
    return gathered
