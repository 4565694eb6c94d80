"""The collectives at the edges of a tensor-parallel region, where each rank has its own values.

Function                             Forward       Backward
copy_to_tensor_parallel_region       identity      all-reduce    (f in the paper)
reduce_from_tensor_parallel_region   all-reduce    identity      (g in the paper)
gather_from_tensor_parallel_region   all-gather    split
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opdeck.ops.all_reduce import all_reduce_sum
from opdeck.ops.all_reduce.functions import gather_dim
from opdeck.ops.all_reduce.operators import refuse_second_order
from opdeck.parallel.ranks.group import TensorParallelGroup

_MAX_COPIES = 8  # more accumulate only if columns are called outside a forward pass


def copy_to_tensor_parallel_region(
    x: Tensor, group: TensorParallelGroup, *, shared: bool = False
) -> Tensor:
    """The identity in forward, and an all-reduce of the gradient in backward.

    With `shared`, column-parallel layers that take the same input share one all-reduce.
    """
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x
    if not shared or torch.compiler.is_compiling():
        return _Copy.apply(x, group)
    copied = group.current.copied
    found = copied.get(id(x))
    if found is None or found[1] != x._version:
        if len(copied) > _MAX_COPIES:
            copied.clear()
        found = copied[id(x)] = x, x._version, _Copy.apply(x, group)
    return found[2]


def reduce_from_tensor_parallel_region(x: Tensor, group: TensorParallelGroup) -> Tensor:
    """The sum of the ranks' partial results. Its gradient passes through as it is."""
    if x.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        return _Reduce.apply(x, group)  # cheaper than dispatching the operator
    return all_reduce_sum(x, group.process_group)


def gather_from_tensor_parallel_region(
    x: Tensor, group: TensorParallelGroup, widths: Sequence[int], dim: int = -1
) -> Tensor:
    """Concatenates the ranks' shards. The code that follows must be the same on every rank."""
    if x.requires_grad and torch.is_grad_enabled():
        return _Gather.apply(x, group, widths, dim)
    return gather_dim(x, dim, widths, group.process_group)


def local_part(x: Tensor, group: TensorParallelGroup, widths: Sequence[int], dim: int) -> Tensor:
    return x.narrow(dim, sum(widths[: group.rank]), widths[group.rank])


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: TensorParallelGroup) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_second_order()
        return all_reduce_sum(grad, ctx.group.process_group), None


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: TensorParallelGroup) -> Tensor:
        return all_reduce_sum(x.detach(), group.process_group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_second_order()
        return grad, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, group: TensorParallelGroup, widths: Sequence[int], dim: int
    ) -> Tensor:
        ctx.group, ctx.widths, ctx.dim = group, widths, dim
        return gather_dim(x, dim, widths, group.process_group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        refuse_second_order()
        return local_part(grad, ctx.group, ctx.widths, ctx.dim), None, None, None
