"""The collectives of sequence parallelism (Korthikanti et al., 2022), along dimension 1.

Function                                     Forward          Backward
scatter_to_sequence_parallel_region          split            all-gather
reduce_scatter_to_sequence_parallel_region   reduce-scatter   all-gather
gather_from_sequence_parallel_region         all-gather       split, or reduce-scatter
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opdeck.ops.all_reduce.functions import gather_dim, sum_and_scatter
from opdeck.ops.all_reduce.operators import refuse_second_order
from opdeck.parallel.ranks.group import TensorParallelGroup

from .mappings import gather_from_tensor_parallel_region, local_part


def scatter_to_sequence_parallel_region(x: Tensor, group: TensorParallelGroup) -> Tensor:
    """This rank's positions of `x`."""
    return _Scatter.apply(x, group, group.current.positions, False)


def reduce_scatter_to_sequence_parallel_region(x: Tensor, group: TensorParallelGroup) -> Tensor:
    """This rank's positions of the ranks' sum."""
    return _Scatter.apply(x, group, group.current.positions, True)


def gather_from_sequence_parallel_region(x: Tensor, group: TensorParallelGroup) -> Tensor:
    """All the positions of `x`.

    If a column-parallel layer takes the result, its backward all-reduce becomes a reduce-scatter.
    """
    current = group.current
    is_recorded = x.requires_grad and torch.is_grad_enabled()
    if not (current.scatters and is_recorded) or torch.compiler.is_compiling():
        return gather_from_tensor_parallel_region(x, group, current.positions or (), 1)
    whole, for_columns = _GatherWithColumnCopy.apply(x, group, current.positions)
    current.copied[id(whole)] = whole, whole._version, for_columns
    return whole


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, group: TensorParallelGroup, widths: Sequence[int], is_partial: bool
    ) -> Tensor:
        ctx.widths, ctx.process_group = widths, group.process_group
        if is_partial:
            return sum_and_scatter(x, 1, widths, group.process_group)
        return local_part(x, group, widths, 1).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        refuse_second_order()
        return gather_dim(grad, 1, ctx.widths, ctx.process_group), None, None, None


class _GatherWithColumnCopy(torch.autograd.Function):
    """An all-gather with two outputs that hold the same values.

    The first receives complete gradients, which backward splits. The second, for column-parallel
    layers, receives partial gradients, which backward reduce-scatters.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, group: TensorParallelGroup, widths: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        ctx.group, ctx.widths = group, widths
        ctx.set_materialize_grads(False)
        whole = gather_dim(x, 1, widths, group.process_group)
        return whole, whole.detach()

    @staticmethod
    def backward(
        ctx: Any, whole: Tensor | None, partial: Tensor | None
    ) -> tuple[Tensor | None, None, None]:
        refuse_second_order()
        group, widths = ctx.group, ctx.widths
        grad = None if partial is None else sum_and_scatter(partial, 1, widths, group.process_group)
        if whole is not None:
            own = local_part(whole, group, widths, 1)
            grad = own if grad is None else grad + own
        return grad, None, None
