"""The hooks of a split model that release bcdf629 pickled. Its parameters stay plain slices."""

from typing import Any

import torch
from torch import Tensor, nn

from opdeck.parallel.collectives.agreement import Call, by_name
from opdeck.parallel.collectives.arguments import refuse_attentions
from opdeck.parallel.collectives.group import TensorParallelGroup

SLICES = "_opdeck_slices"


class SummedGradients:
    """`rows` are this rank's among `size`, if it does not hold them all."""

    backward_only = True
    team: TensorParallelGroup
    dim: int
    size: int
    rows: list[int]

    def __call__(self, module: nn.Module, args: object) -> None:
        for parameter in module.parameters() if torch.is_grad_enabled() else ():
            hooks = parameter._backward_hooks or {}
            if parameter.requires_grad and self._sum not in hooks.values():
                parameter.register_hook(self._sum)

    def _sum(self, grad: Tensor) -> Tensor:
        if not self.rows:
            return self.team.sum(grad)
        dim = min(self.dim, grad.dim() - 1)
        rows = torch.tensor(self.rows, device=grad.device)
        whole = grad.new_zeros(*grad.shape[:dim], self.size, *grad.shape[dim + 1 :])
        return self.team.sum(whole.index_copy_(dim, rows, grad)).index_select(dim, rows)


class Entrance:
    team: TensorParallelGroup

    def _enter(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        refuse_attentions(model, kwargs)
        if not torch.compiler.is_compiling():
            Call({}, by_name(type(model).forward, args, kwargs)).agree(self.team, may_wait=False)
