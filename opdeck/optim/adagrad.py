"""torch's Adagrad on the fused kernel."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from opdeck.ops.adagrad.operators import OPERATORS

from .fused import Batch, FusedOptimizer, refuse_differentiable
from .state import STATE_BITS, Group, State


class FusedAdagrad(FusedOptimizer, torch.optim.Adagrad):
    """torch's Adagrad, with `FusedAdam`'s options. A sparse gradient touches only its rows."""

    _operators = OPERATORS

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        compensated: bool = False,
        state_bits: int = 32,
    ) -> None:
        refuse_differentiable(differentiable)
        numbers = (lr, lr_decay, weight_decay, initial_accumulator_value, eps)
        # torch's constructor checks the numbers, and would make state of its own for parameters.
        checked = torch.optim.Adagrad([torch.zeros(())], *numbers, foreach, maximize=maximize)
        torch.optim.Optimizer.__init__(self, params, {**checked.defaults, "fused": fused})
        self._set_options(compensated, state_bits)
        self._make_state()  # as torch's does

    def _settings(self, group: Group) -> Group:
        return group

    def _plan(self, index: int, additions: dict[Tensor, State]) -> Iterator[Batch]:
        group = self.param_groups[index]
        given = [param for param in group["params"] if param.grad is not None]
        sparse = [param for param in given if param.grad.is_sparse]
        dense = [param for param in given if not param.grad.is_sparse] if sparse else given
        yield from self._plan_for(index, dense, additions)
        for param in sparse:
            yield self._on_rows(group, param, param.grad, additions)

    def _on_rows(
        self, group: Group, param: Tensor, grad: Tensor, additions: dict[Tensor, State]
    ) -> Batch:
        if group["weight_decay"] or group.get(STATE_BITS) == 8:
            raise RuntimeError(
                "opdeck: a sparse gradient takes no weight_decay and no state_bits=8"
            )
        grad = grad.coalesce()
        places = tuple(grad.indices())
        *state, steps = self._layout.columns(self.state, [param], group, additions)
        wholes = [[param.detach()], *state]
        rows = [[tensor[places] for tensor in tensors] for tensors in wholes]

        def put_back() -> None:
            for tensors, parts in zip(wholes, rows, strict=True):
                for tensor, part in zip(tensors, parts, strict=True):
                    tensor.index_put_(places, part)

        batch = self._batch(group, [rows[0], [grad.values()], *rows[1:], steps])
        return Batch(batch.update, put_back)
