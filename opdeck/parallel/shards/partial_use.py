"""Replicated parameters whose gradient is partial on each rank, such as a norm applied to heads."""

from typing import Literal

import torch
from torch import Tensor

from opdeck.parallel.collectives.mappings import copy_to_tensor_parallel_region
from opdeck.parallel.pickling import TensorParallelPart
from opdeck.parallel.ranks.group import TensorParallelGroup

from .spec import Ranges, take_shard


class PartialUse(TensorParallelPart, kind="partial use"):
    """Returns the tensor to compute with, whose gradient is all-reduced in backward.

    With `ranges`, the rank uses only those ranges along `dim`. With `during`, the gradient is
    partial only while that field of the `ForwardPass` is set.
    """

    def __init__(
        self,
        dim: int = 0,
        ranges: Ranges = (),
        during: Literal["positions", "scatters"] | None = None,
    ) -> None:
        self.dim, self.ranges, self.during = dim, ranges, during
        self._taken: Tensor | None = None

    def _arguments(self) -> tuple[object, ...]:
        return self.dim, self.ranges, self.during

    def __call__(self, whole: Tensor, group: TensorParallelGroup) -> Tensor:
        if self.during is None or getattr(group.current, self.during):
            whole = copy_to_tensor_parallel_region(whole, group)
        if not self.ranges:
            return whole
        taken = take_shard(whole, self.dim, self.ranges)
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return taken
        # Reuse one buffer, since a recorded graph reads the same memory at each replay.
        kept = self._taken
        if kept is None or (kept.dtype, kept.device) != (taken.dtype, taken.device):
            with torch.inference_mode(False):
                kept = self._taken = torch.empty_like(taken)
        return kept.copy_(taken)
