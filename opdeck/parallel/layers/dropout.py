"""Selects the random stream for a dropout that runs outside the parallel layers, such as LoRA's."""

from torch import Tensor, nn

from opdeck.parallel.ranks.group import TensorParallelGroup

from .base import AroundForward


class ParallelDropout(AroundForward, kind="dropout"):
    backward_only = True

    def __init__(self, group: TensorParallelGroup, input_is_parallel: bool) -> None:
        self.group, self.input_is_parallel = group, input_is_parallel

    def _arguments(self) -> tuple[object, ...]:
        return self.group, self.input_is_parallel

    def before(self, module: nn.Module, x: Tensor) -> Tensor:
        if module.training and self.input_is_parallel:
            self.group.rng.use_local(x.device)
        elif module.training:
            self.group.rng.use_shared()
        return x
