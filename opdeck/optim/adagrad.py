"""torch's Adagrad on the fused kernel."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from opdeck.ops.adagrad.operators import OPERATORS

from .fused import Batch, FusedOptimizer, refuse_differentiable
from .state import STATE_BITS, Group, State


class FusedAdagrad(FusedOptimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, with one kernel call for each parameter group, device and dtype.

    The keyword options are those of `FusedAdam`. A sparse gradient updates only its own rows, and
    cannot be combined with `weight_decay` or `state_bits=8`. Unlike torch's class, this one makes
    no state for frozen parameters, and honours a group's own `initial_accumulator_value`.
    """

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
        self._make_state()  # torch's Adagrad also makes its state in the constructor

    def share_memory(self) -> None:
        """Move the accumulators to shared memory, in whichever form they are stored."""
        for state in self.state.values():
            for key, tensor in state.items():
                if key != "step":  # as in torch, each process counts its own steps
                    tensor.share_memory_()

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
        """Update copies of the rows that a sparse gradient has, and write them back."""
        if group["weight_decay"] or group.get(STATE_BITS) == 8:
            raise RuntimeError(
                "opdeck: a sparse gradient cannot be used with weight_decay or state_bits=8"
            )
        grad = grad.coalesce()
        indices = tuple(grad.indices())
        *state, steps = self._layout.columns(self.state, [param], group, additions)
        wholes = [[param.detach()], *state]
        rows = [[tensor[indices] for tensor in tensors] for tensors in wholes]

        def put_back() -> None:
            for tensors, parts in zip(wholes, rows, strict=True):
                for tensor, part in zip(tensors, parts, strict=True):
                    tensor.index_put_(indices, part)

        batch = self._batch(group, [rows[0], [grad.values()], *rows[1:], steps])
        return Batch(batch.update, put_back)
